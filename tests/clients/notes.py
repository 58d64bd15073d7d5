"""A small corpus, in which the note that is nearest to the question does not answer it."""

QUESTION = "What is the name of the mule that carries the salt?"
ANSWER = (
    "On Mondays a grey mule named Canela leaves the village at dawn, "
    "and carries the salt over the pass."
)
NEAREST = "A mule that carries salt."
RELATED = "Salt is carried in sacks, two to a mule."
NOTES = [
    "The lighthouse was painted red in 1921.",
    NEAREST,
    "Wool sells best at the autumn fair.",
    ANSWER,
    "The ferry does not sail in fog.",
    RELATED,
]
