"""What the words on a run's page mean."""

GLOSSARY = {
    # Kinds of items
    "Type": "The kind of question.",
    "noul": "A question whose answer is yes or no.",
    "choice": "A question whose answer is one of a list of options.",
    "score": "A question whose answer is a level on a scale.",
    "Family": "One question of a labelled table, or the items that a task file groups as one kind of task.",
    "Tier": "How hard JevBench, a public benchmark, rates the item: easy, standard, judge or hard.",
    "Item": "One question about one text.",
    "Gold answer": "The answer that the labels say is right.",
    "Fingerprint": "A hash of the model and the prompt's wording. Runs with the same one were asked in the same way.",
    # Scores
    "Accuracy": "The share of items whose likeliest answer was the right one. An item with no answer counts as wrong.",
    "95% interval": "Where the accuracy on many more such items would probably lie. Fewer items make it wider.",
    "Wrong": "Answered, with another option than the right one.",
    "Invalid": "The reply had no usable probabilities.",
    "Refused": "The server would not take the request, for example as too long.",
    "Failed": "No reply came, or the server reported a fault.",
    "Brier": "The squared error of the probabilities: 0 is sure and right, 2 is sure and wrong, a coin gets 0.5.",
    "ECE": (
        "Expected calibration error: the average gap between the probability given and the share of answers that were "
        "right. 0 is perfect."
    ),
    "TVD": "Total variation distance: how far the probabilities are from the known true ones, from 0 (the same) to 1.",
    "Ordinal error": "For a score, how many levels its average is from the right level.",
    "Probabilities trusted": "Whether answers that were given, say, 80% were right about 80% of the time.",
    # Costs
    "p50": "Half of the rows are at or under this; for p95 and p99, 95% and 99% are.",
    "Latency, s": "Seconds from sending a request to having its answer.",
    "Input tokens": "The length of the prompts. A token is a word, or a piece of one.",
    "Computed tokens": "Those that the engine worked through, and did not find in its cache.",
    "Output tokens": "One for each read, and any that were spent on reasoning.",
    "Reads": "How many times the model was asked for a letter.",
    "Label mass": "The probability that the model gave to any option's letter. Far under 1, it meant something else.",
    # Retrieval
    "Characters": "The length of the text in which a fact was to be found.",
    "Facts found": "Right answers where the text held the fact.",
    "Absences noticed": "Where the text lacked the fact, how often the model said so.",
    "x_none, present": "The mean probability of “none of these” where the text held the fact; best near 0.",
    "x_none, missing": "The same where the text lacked it; best near 1.",
    # JevBench
    "JevBench": "A public benchmark of decision models. Its rules have changed from version to version.",
    "Competence": "How far the model is on the way from guessing (0) to perfect (100). Under 0 is worse than guessing.",
    "v1.5": "With v1.6 and v1.7, versions of the rules of JevBench, a public benchmark.",
    "Intelligence": "Accuracy, in which the harder tiers weigh more. From v1.3, only what is above chance counts.",
    "Calibration": "How well the probabilities of the hard tier mean what they state. 100 is perfect.",
    "Speed": "100 for answers in 0.1 s, and 20 less each time that they take ten times as long.",
    "Cost": "100 for $0.001 per 1,000 answers, and 30 less each time that they cost ten times as much.",
    "Composite": "JevBench's one score, from those four. Higher is better on each.",
}
