from typing import Literal

from pydantic import BaseModel, Field
from pydantic_ai import Agent


class Ticket(BaseModel):
    team: Literal["billing", "shipping"] = Field(description="Which team?")


# This provider reads SYSTEM_ONE_BASE_URL, and has no hosted address to fall back on.
agent = Agent("system-one:jev-latest", output_type=Ticket)
print(agent.run_sync("The shipping label fell off and my parcel is lost.").output.team)
