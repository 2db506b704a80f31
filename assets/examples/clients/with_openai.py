import os

from openai import OpenAI

with OpenAI(base_url=os.environ["OPENAI_BASE_URL"]) as client:
    reply = client.decisions.create(
        model="jev-latest",
        input="The shipping label fell off and my parcel is lost.",
        questions=[
            {"type": "choice", "instructions": "Which team?", "choices": [{"value": "billing"}, {"value": "shipping"}]}
        ],
    )

print(reply.answers[0].choice)
