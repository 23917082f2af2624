// Shown in place of a view that the server refuses.

import { h } from "./dom.js";
import { isToken, keepToken } from "./tokens.js";

let hasTried = false;

export function signIn(refusal, job, retry) {
  function submit(event) {
    event.preventDefault();
    const field = event.target.elements.token;
    const text = field.value.trim();
    const link = text.match(/#\/jobs\/.+\?token=.+/);
    field.value = "";
    hasTried = true;
    if (link) return location.assign(link[0]);
    if (isToken(text)) keepToken(text);
    retry();
  }

  const isUnknown = refusal.status === 401;
  const reason = refusal.message[0].toUpperCase() + refusal.message.slice(1);
  return h(
    "section.sign-in",
    { key: "sign-in" },
    h("h1", {}, refusal.status === 404 ? "No such job" : "Sign in"),
    (hasTried || !isUnknown) && h("p.warning", { role: "alert" }, `${reason}.`),
    h("p", {}, "For a job of your own, run this where you started it, and open what it prints:"),
    h("pre", {}, h("code", {}, `stallwatch link ${job ?? ""}`.trim())),
    h("p.muted", {}, "Add the job's ", h("code", {}, "--server"), " option, if it has one."),
    h(
      "form",
      { onsubmit: submit },
      h("label", { for: "token" }, "Or paste that link, or a read token"),
      h("input", { id: "token", type: "password", required: true, autocomplete: "off" }),
      h("button", {}, "Sign in"),
    ),
  );
}
