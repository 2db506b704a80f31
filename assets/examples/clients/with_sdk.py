import os

from typesafe_sdk import Choice, TypeSafeClient

# Passed by hand, a missing variable is an error here, and not a request to the hosted API.
with TypeSafeClient(base_url=os.environ["TYPESAFE_BASE_URL"]) as client:
    reply = client.system_one(
        state="The shipping label fell off and my parcel is lost.",
        questions={"team": Choice(instructions="Which team?", criteria={"billing": None, "shipping": None})},
        extra_body={"x_options": {"gates": {"act": 0.9}}},
    )

# The SDK's own types leave out our x_ fields.
print(reply.choices["team"].choice, reply.raw_http_response.json()["answers"]["team"]["x_gate"])
