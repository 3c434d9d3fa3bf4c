// Reads the page's data, and draws the parts that it has.

/** Large data is a string: gzip in base64. */
async function unpacked(data) {
  if (typeof data !== "string") return data;
  const text = atob(data);
  const bytes = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
  return new Response(
    new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip")),
  ).json();
}

const report = await unpacked(JSON.parse(document.getElementById("data").textContent));
const known = Object.entries(report.facts ?? {});
const parts = [
  report.problems.map((problem) => el("p.problem", null, problem)),
  report.steps && runParts(report.steps),
  report.steps && report.checkpoint && el("h2", null, `Inside ${report.checkpoint.name}`),
  report.checkpoint && checkpointParts(report.checkpoint),
  report.diff && diffParts(report.diff),
  known.length > 0 && section("Files and metadata", null, facts(known)),
];
document.querySelector("main").append(...parts.flat().filter(Boolean));
