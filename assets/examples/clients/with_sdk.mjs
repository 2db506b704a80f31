import { choice, TypeSafeClient } from "@typesafe-ai/sdk";

const baseURL = process.env.TYPESAFE_BASE_URL;
if (!baseURL) throw new Error("Set TYPESAFE_BASE_URL, or the request would go to the hosted API.");

const { answers } = await new TypeSafeClient({ baseURL }).systemOne({
  state: "The shipping label fell off and my parcel is lost.",
  questions: { team: choice("Which team?", { billing: null, shipping: null }) },
});
console.log(answers.team.choice);
