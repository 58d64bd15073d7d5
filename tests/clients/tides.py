"""The task that every client is given, and what the scripted model says about it."""

from pydantic import BaseModel

MODEL = "scripted"
API_KEY = "harbour-key"
CONTEXT = 4096

INSTRUCTIONS = "You advise sailors."
QUESTION = "How high is the tide at Vigo and Bilbao in 2 days?"
TOO_LONG = "word " * (CONTEXT + 1)

HEIGHTS = {"Vigo": 3.7, "Bilbao": 4.2}
THOUGHTS = ["I need the tide tables.", "I have both heights."]
"""Before the calls, and before the answer."""
ANSWER = "It is 3.7 m at Vigo and 4.2 m at Bilbao."


class Tide(BaseModel):
    port: str
    metres: float


class Forecast(BaseModel):
    tides: list[Tide]


FORECAST = Forecast(tides=[Tide(port=port, metres=metres) for port, metres in HEIGHTS.items()])

# For the clients that do not derive a tool from a function.
DESCRIPTION = "Gives the height of the tide in metres."
PARAMETERS = {
    "type": "object",
    "properties": {
        "port": {"type": "string"},
        "days": {"type": "integer"},
        "high": {"type": "boolean"},
    },
    "required": ["port", "days", "high"],
    "additionalProperties": False,
}
