// The words under an answer. The server gives the reason for each gate, and nothing here works one out.

const ADVICE = {
  act: "Act on it",
  confirm: "Suggest it, and let a person confirm",
  escalate: "Hand it to a person",
};
const UNFAMILIAR = "text is unlike those that the encoder learned from";
const LOW_LABEL_MASS = 0.5;

/** One for each `x_gate_reason`. `threshold` names a number and whose it is. */
const REASONS = {
  reaches_act: (threshold) => `it reaches ${threshold} for “act”`,
  below_act: (threshold) => `it is under ${threshold} for “act”`,
  below_confirm: (threshold) => `it is too unsure, under ${threshold} for “confirm”`,
  refit: (threshold) => `the certified fit was under ${threshold} for “act”. These bars are from the fit on all labelled rows, which never acts`,
  unfamiliar: () => `the ${UNFAMILIAR}, so its percentages cannot be trusted`,
  no_certificate: () => "the profile has no certificate for this question, so no answer is “act”",
  never_acts: () => "the certificate never gives “act” to this answer, however sure it is",
  suspended: () => "it would be “act”, but for an alarm",
  late: () => "reasoning ran out of time, and the certificate covers only finished reasoning",
  truncated: () => "part of the state was left out, and the certificate covers only whole states",
  halted: () => "a step of the profile could not run",
  departure: () => "this is not what was calibrated",
  distilled: () => "this question was distilled from the model's own answers, and no label shows that they are right",
  not_calibrated: () => "the server's profile does not have this question",
  other_steps: () => "the profile has this question, but was calibrated with other steps. Untick those under “Gates and effort” to follow it",
  other_wording: () => "the profile has this question, but was calibrated in another wording",
  other_questions: () => "this model reads its questions together, so the profile applies only when all of its own are asked, and no others",
  images: () => "the profile was calibrated on text alone",
};

/** Rounding must not turn a doubt into certainty. */
export function percent(probability) {
  if (probability > 0 && probability < 0.001) return "<0.1%";
  if (probability < 1 && probability > 0.999) return ">99.9%";
  return `${(100 * probability).toFixed(1)}%`;
}

export function whyGate({ x_gate: gate, x_gate_reason: reason, x_gate_threshold: threshold }, ownGates) {
  const advice = ADVICE[gate] ?? "No gate";
  if (!reason) return `${advice}: the server has no profile.`;
  const number = Number((100 * threshold).toFixed(2));
  return `${advice}: ${REASONS[reason](`${ownGates ? "your" : "the profile's"} threshold of ${number}%`)}.`;
}

export function whoAnswered({ x_steps: steps = [], x_trace: trace }, model) {
  if (steps.at(-1) === "encoder") {
    const modelRead = trace.some(({ step }) => step !== "encoder");
    const others = modelRead ? `The model, ${model}, read it too, and its answer was not used.` : "No language model read the text.";
    return `Answered by the encoder, ${trace[0].reader}. ${others}`;
  }
  if (steps.includes("encoder")) return `Answered by the model, ${model}, after the encoder passed it on.`;
  return `Answered by the model, ${model}.`;
}

export function promises(answer, ownGates) {
  const { x_bound: bound, x_agreement: agreement, x_miss_bounds: missBounds = [] } = answer;
  const sentences = [];
  if (answer.x_certified) {
    sentences.push(`Certified: at most ${percent(bound.max_error)} of “act” answers are wrong, with ${percent(bound.confidence)} confidence.`);
    for (const { options, max_miss: most } of missBounds) {
      sentences.push(`At most ${percent(most)} of true “${options.join("”, “")}” rows are acted on as something else.`);
    }
  } else if (bound) {
    sentences.push("An alarm has suspended the certificate.");
  }
  if (agreement) {
    sentences.push(`At least ${percent(agreement.min_agreement)} of the encoder's answers are the model's, with ${percent(agreement.confidence)} confidence.`);
  }
  if (answer.x_uncertified) sentences.push(`No certificate applies: ${answer.x_uncertified}.`);
  if (ownGates) sentences.push("Your own gates are never certified.");
  return sentences;
}

export function remarks(answer) {
  const { x_label_mass: mass, x_omitted_tokens: omitted, x_reason: reasoning } = answer;
  return [
    answer.x_unfamiliar && answer.x_gate_reason !== "unfamiliar" && `The ${UNFAMILIAR}.`,
    omitted && `${omitted.toLocaleString("en")} tokens were left out of the middle of the state.`,
    answer.x_none !== undefined && "The API gives “none of these” apart, as x_none, and scales the rest to 100%.",
    answer.x_pages && `Read in ${answer.x_pages} pages and a final.`,
    answer.x_orders > 1 && `Read in ${answer.x_orders} orders.`,
    reasoning && (reasoning === "deadline" ? "Reasoning ran out of time." : "Answered after reasoning."),
    mass < LOW_LABEL_MASS && `The model gave the option letters only ${percent(mass)} in all, so trust this less.`,
  ].filter(Boolean);
}
