import { typeSafeAi } from "@ai-sdk/typesafe-ai";
import { experimental_decide } from "ai";

if (!process.env.TYPESAFE_AI_BASE_URL) {
  throw new Error("Set TYPESAFE_AI_BASE_URL, or the request would go to the hosted API.");
}

const { answers } = await experimental_decide({
  model: typeSafeAi.decisionModel("jev-latest"),
  state: "The shipping label fell off and my parcel is lost.",
  questions: { team: { type: "choice", instructions: "Which team?", criteria: { billing: null, shipping: null } } },
});
console.log(answers.team.choice);
