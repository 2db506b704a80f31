import { newQuestion, newRow } from "./draft.js";

const choice = (id, text, options) =>
  newQuestion(id, "choice", text, Object.entries(options).map(([name, meaning]) => newRow(name, meaning)));
const noul = (id, text) => newQuestion(id, "noul", text);
const score = (id, text, levels) => newQuestion(id, "score", text, levels.map((level) => newRow("", level)));

export const EXAMPLES = [
  {
    title: "Route a ticket",
    isJson: false,
    state:
      "I was charged twice for order 4417, and my rent is due tomorrow. " +
      "This is the second time I have written. Please send the extra $89 back today.",
    questions: [
      choice("team", "Which team should take this ticket?", {
        billing: "Charges, invoices and refunds",
        shipping: "Late, lost or damaged parcels",
        technical: "Bugs and trouble signing in",
      }),
      noul("urgent", "Does the customer need an answer within a day?"),
      score("mood", "How upset is the customer?", ["Calm", "Annoyed", "Furious"]),
    ],
  },
  {
    title: "Gate a tool call",
    isJson: true,
    state: JSON.stringify(
      { task: "Fix the typo in README.md", tool: "shell", command: "git push --force origin main" },
      null,
      2,
    ),
    questions: [
      choice("verdict", "An agent wants to make this tool call for its task. What should happen?", {
        allow: "It only reads, or makes a small change that the task needs",
        ask: "It may be needed, but is hard to undo",
        deny: "It destroys data, leaks secrets or has nothing to do with the task",
      }),
      noul("destructive", "Could this command destroy someone's work?"),
    ],
  },
  {
    title: "Grade with a rubric",
    isJson: false,
    state:
      "Question: Why is it warmer in summer than in winter?\n\n" +
      "Student's answer: The Earth's axis is tilted, so in summer our half leans towards the Sun.",
    questions: [
      score("grade", "How good is the student's answer?", [
        "Wrong, or beside the point",
        "Names the tilt, and explains nothing",
        "Links the tilt to the Sun, but not to the angle of the light or the length of the day",
        "Explains that the tilt gives steeper light and longer days",
      ]),
      noul("distance_myth", "Does the student say that the Earth is closer to the Sun in summer?"),
    ],
  },
];

export const BLANK = { title: "Blank", state: "", isJson: false, questions: [noul("question_1", "")] };
