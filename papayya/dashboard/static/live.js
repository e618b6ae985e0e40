// Keeps a page current, without moving anything that a person may be about to press or is reading.
"use strict";

const SECONDS = 2;
let last = document.querySelector("main").innerHTML;

function isInUse(main) {
  return (
    document.hidden ||
    main.querySelector("details[open], form:hover, .card.acts:hover, form:focus-within") !== null ||
    [...main.querySelectorAll("input:not([type=hidden])")].some((input) => input.value !== input.defaultValue) ||
    !getSelection().isCollapsed
  );
}

async function refresh() {
  const main = document.querySelector("main");
  if (isInUse(main)) return;
  const response = await fetch(location.href);
  if (!response.ok) throw new Error(response.statusText);
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  const fresh = page.querySelector("main");
  if (fresh.innerHTML !== last && !isInUse(main)) {
    last = fresh.innerHTML;
    main.replaceWith(fresh);
  }
  document.querySelector("#waiting").replaceWith(page.querySelector("#waiting"));
}

async function keepRefreshing() {
  const stale = await refresh().then(() => false, () => true);
  document.querySelector("#stale").hidden = !stale;
  setTimeout(keepRefreshing, SECONDS * 1000);
}

document.addEventListener("submit", (event) => {
  const question = event.submitter?.dataset.confirm;
  if (question && !confirm(question)) event.preventDefault();
});
if (document.querySelector("main").hasAttribute("data-live")) setTimeout(keepRefreshing, SECONDS * 1000);
