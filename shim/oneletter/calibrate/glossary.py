"""What the words on a calibration's page mean."""

GLOSSARY = {
    # The result
    "Certified": "Said of a question once a test on held-out rows shows that its automated answers keep the bound.",
    "Automated": "The share of rows whose answer is sure enough to use with no person looking. Their gate is “act”.",
    "Wrong there": "How many of those automated rows got a wrong answer.",
    "Accuracy": "The share of all rows, automated or not, whose likeliest answer was the right one.",
    "Probabilities trusted": "Whether answers that were given, say, 80% were right about 80% of the time.",
    "Profile": "The file that calibration wrote. It holds what was learned from your labels, and any certificates.",
    "Fingerprint": "A hash of the model and the prompt's wording. The profile is for that model alone.",
    "Uncorrected": "The language model's own probabilities, before anything is learned from your labels.",
    "Held out": "Labelled rows that are not learned from, so that they can be tested on.",
    "Cross-validated": "Each row was answered by a fit that left it out. That gives an estimate, and no promise.",
    # Options, tags and parts
    "True label": "The answer that your labels say is right.",
    "Answered right": "The share of these rows whose likeliest answer was their label.",
    "Error": "The wrong answers, as a share of the automated rows.",
    "95% interval": "Where that error would probably lie on many more such rows. Fewer rows make it wider.",
    "Miss bound": "The certified limit on the share of a tag's rows that are automated without it.",
    # The cascade
    "Step": "One way to get an answer. A row goes through the steps in order, until one is sure enough.",
    "encoder": "A small, fast network that turns a text into numbers. It is not the language model.",
    "options-first": "The language model, with the options before the text, so that it need read them only once.",
    "read": "The language model is asked once, and answers with one letter.",
    "reread": "The language model is asked several times, with the options in other orders.",
    "reason": "The language model thinks in words before it answers.",
    "Share of rows": "How many of the rows this step answers; the others go on to the next.",
    "What was learned": "How this step's probabilities come from your labels.",
    "none": "The model's probabilities are used as they are.",
    "temperature": "The model's probabilities are all made more sure, or all less.",
    "bias": "The model is corrected for being too sure or unsure, and for favouring some options.",
    "matrix": "The model is corrected for being too sure or unsure, and for the options that it favours or mixes up.",
    "head": "A linear classifier on the encoder's numbers.",
    "probe": "A linear classifier on further outputs of the model, combined with its letter.",
    "blend": "The encoder's answer and the model's are combined.",
    "Passes on below": "A row whose answer is less likely than this goes on to the next step.",
    "Automated from": "The least probability at which this answer is automated.",
    "Calibration error (ECE)": (
        "The average gap between the probability given and the share of answers that were right. 0 is perfect."
    ),
    "Tokens a row": "The cost: how many words, or pieces of words, the language model works through for one row.",
    "Cost in plain reads": "The tokens for a row, where asking the model once is 1.",
}
