// Renders a gallery's decision, and a bar chart of the candidates' scores with the threshold.

import { getElement, createElement, createBidiText, formatCount, formatPercent } from "./dom.js";
import { renderFaceList } from "./face-list.js";
import { describeFace } from "./group.js";

const formatScore = (score) => score.toFixed(2).replace("-", "−");

/** Replaces the banner and clears the chart. `kind` selects the colour; `title` and `detail` are arrays of nodes or text. */
export function renderDecisionBanner(kind, title, detail) {
  getElement("decision-banner").dataset.kind = kind;
  getElement("decision-banner").replaceChildren(createElement("h3", {}, ...title), createElement("p", { className: "hint" }, ...detail));
  for (const id of ["scores", "decision-faces"]) getElement(id).replaceChildren();
}

/** Confirms an enrolment, and warns if the capture also matches other identities. */
export function showEnrolment(name, { matches }) {
  const matchNodes = matches.flatMap(({ identity }, index) => [index ? ", " : "", createBidiText(identity)]);
  const warning = ["This capture also matches ", ...matchNodes, ". Is one person enrolled under two names?"];
  const hint = ["Now try a new capture, and press Identify."];
  renderDecisionBanner("enrolled", ["Enrolled ", createBidiText(name)], matchNodes.length ? warning : hint);
}

/** Explains the `identity_mismatch` `error` of an enrolment under `name`, with a button that calls `onOverride`. */
export function showMismatch(name, error, onOverride) {
  renderDecisionBanner("mismatch", [error.title], [error.message, " Continue only if it shows ", createBidiText(name), " and nobody else."]);
  getElement("decision-banner").append(createElement("button", { onclick: onOverride }, "Enrol anyway"));
  getElement("decision-banner").parentElement.scrollIntoView({ block: "nearest" });
}

/** Renders a response of the identify route. */
export function showDecision({ decision, identity, threshold, candidates, detail, false_accept_rate: rate }) {
  const explanation = `The threshold is set so that no more than ${formatPercent(rate)} of people who are not enrolled should match.`;
  if (decision === "identity") renderDecisionBanner(decision, ["This is ", createBidiText(identity)], [explanation]);
  else if (decision === "distractor") renderDecisionBanner(decision, ["Nobody in this gallery"], [`No score is high enough. ${explanation}`]);
  else renderDecisionBanner(decision, ["Not calibrated yet"], [detail ?? ""]);
  if (candidates.length) showScores(candidates, decision === "uncalibrated" ? null : threshold);
  getElement("decision-banner").parentElement.scrollIntoView({ block: "nearest" });
}

/** Renders the `decisions` on every face of a `group`. A click on a face calls `onPick(index)`. */
export function showGroupDecision(group, decisions, onPick) {
  const namedCount = decisions.filter((decision) => describeFace(null, decision).name).length;
  const title = `${namedCount} of ${formatCount(decisions.length, "face")} recognised`;
  renderDecisionBanner(namedCount ? "identity" : "distractor", [title], ["Click a face to see its scores, or to enrol it."]);
  renderFaceList(getElement("decision-faces"), group, decisions, onPick);
  getElement("decision-banner").parentElement.scrollIntoView({ block: "nearest" });
}

/** Marks one face in the list of a group, and shows the scores of its decision. */
export function showFaceScores({ face, decision, threshold, candidates = [] }) {
  for (const button of getElement("decision-faces").querySelectorAll("button")) button.ariaCurrent = Number(button.value) === face;
  getElement("scores").replaceChildren();
  if (candidates.length) showScores(candidates, decision === "uncalibrated" ? null : threshold);
}

function showScores(candidates, threshold) {
  const values = [...candidates.map(({ score }) => score), threshold ?? candidates[0].score];
  const [min, max] = [Math.min(...values), Math.max(...values)];
  const padding = (max - min || 1) * 0.15;
  const getBarPosition = (score) => `${(100 * (score - min + padding)) / (max - min + 1.3 * padding)}%`;
  const rows = candidates.flatMap(({ identity, score }) => {
    const bar = createElement("span", { className: "score-bar" }, createElement("i"));
    bar.classList.toggle("above-threshold", threshold !== null && score >= threshold);
    bar.style.setProperty("--score", getBarPosition(score));
    return [createBidiText(identity), bar, createElement("data", { value: score }, formatScore(score))];
  });
  const chart = getElement("scores");
  chart.classList.toggle("has-threshold", threshold !== null);
  chart.replaceChildren(...rows);
  if (threshold === null) return;
  chart.style.setProperty("--threshold", getBarPosition(threshold));
  chart.append(createElement("span", { className: "threshold" }, `threshold ${formatScore(threshold)}`));
}
