// Presses buttons and keeps a page current, without ever moving a button or losing what a person has typed.
//
// An element with data-key holds the buttons for one thing, such as a call that waits for approval.
// Once that thing is dealt with, here or elsewhere, the element is closed and stays where it is.
"use strict";

const REFRESH_MS = 2000;
// A button that has just appeared is disabled for this long, in case a press was meant for what was there.
const ARMING_MS = 1500;
// A notice of success is shown for this long. Any other notice stays until the next press.
const NOTICE_MS = 20000;

const one = (selector, within = document) => within.querySelector(selector);
const all = (selector, within = document) => [...within.querySelectorAll(selector)];
const openGroups = (main) => all("[data-key]:not(.closed)", main);
const fieldsOf = (within) => all("textarea, input", within);
const addressesOf = (group) => all("form", group).map((form) => form.getAttribute("action")).join();

let shown = one("main").innerHTML;
let latest = null; // The newest page from the server, while it cannot be shown.
let pressesBegun = 0;
let pressesEnded = 0;
let armedAt = 0;
let noticeTimer = null;
let isLive = one("main").hasAttribute("data-live");

function enable(group, isEnabled) {
  for (const button of all("button", group)) button.disabled = !isEnabled;
}

function arm(groups) {
  if (groups.length) armedAt = Date.now() + ARMING_MS;
  for (const group of groups) {
    enable(group, false);
    setTimeout(() => enable(group, !group.classList.contains("closed")), ARMING_MS);
  }
}

function close(group, text, tone) {
  enable(group, false);
  group.classList.add("closed");
  group.append(Object.assign(document.createElement("p"), { className: `result ${tone}`, textContent: text }));
}

function markEdited(field) {
  field.closest("[data-key]").classList.toggle("edited", field.value !== field.dataset.original);
}

function isInUse(main) {
  const typed = openGroups(main).flatMap(fieldsOf).some((field) => field.value !== field.defaultValue);
  const busy = all("details[open], input:focus, textarea:focus, button:focus-visible, button:active", main);
  return typed || busy.some((element) => !element.closest(".closed")) || !getSelection().isCollapsed;
}

// What a group's buttons would do, and where on the screen they are.
function placeOf(group) {
  const boxes = all("button", group).map((button) => button.getBoundingClientRect());
  return `${addressesOf(group)} ${boxes.map((box) => [box.left, box.top].map(Math.round))}`;
}

// Shows the fresh page and returns true, unless that would move or change a button that can be pressed.
function replaceIfSteady(main, fresh) {
  const before = openGroups(main).map(placeOf);
  const [html, left, top] = [fresh.innerHTML, scrollX, scrollY];
  main.replaceWith(fresh);
  const after = openGroups(fresh).map(placeOf);
  if (!before.every((place) => after.includes(place))) {
    fresh.replaceWith(main);
    scrollTo(left, top);
    return false;
  }
  shown = html;
  arm(openGroups(fresh).filter((_, index) => !before.includes(after[index])));
  return true;
}

// Adds the cards that are new below all the others, where they move nothing.
function appendArrivals(main, fresh) {
  const arrivals = one("#arrivals", main);
  const known = new Set(openGroups(main).map((group) => group.dataset.key));
  const added = openGroups(fresh).filter((group) => !known.has(group.dataset.key));
  if (!arrivals || !added.length) return;
  const copies = added.map((group) => document.importNode(group, true));
  arrivals.append(...copies);
  arrivals.hidden = false;
  arm(copies);
}

function update(fresh) {
  const main = one("main");
  const keys = new Set(openGroups(fresh).map((group) => group.dataset.key));
  for (const group of openGroups(main)) {
    if (!keys.has(group.dataset.key)) close(group, "This has changed, or was dealt with elsewhere.", "note");
  }
  const listed = (page) => all("[data-key]", page).map(addressesOf).join();
  const hasOtherButtons = listed(main) !== listed(fresh) || one(".closed", main) !== null;
  let isBehind = hasOtherButtons;
  if (!isInUse(main) && (hasOtherButtons || fresh.innerHTML !== shown)) {
    // While a button can still be pressed, closed cards keep their places and show what was decided.
    const mustStay = hasOtherButtons && one("[data-key]:not(.closed) button", main) !== null;
    isBehind = mustStay || !replaceIfSteady(main, fresh);
  }
  if (isBehind) appendArrivals(main, fresh);
  latest = isBehind ? fresh : null;
  one("#behind").hidden = !isBehind;
}

// The person has asked for the fresh page. What they typed is carried over to it.
function catchUp() {
  if (!latest) return;
  const main = one("main");
  shown = latest.innerHTML;
  main.replaceWith(latest);
  const typed = new Map(openGroups(main).map((group) => [group.dataset.key, fieldsOf(group)]));
  for (const group of openGroups(latest)) {
    for (const old of typed.get(group.dataset.key) ?? []) {
      const field = one(`[name="${old.name}"]`, group);
      if (!field || old.value === old.defaultValue) continue;
      field.value = old.value;
      if (field.matches("textarea")) {
        field.closest("details").open = true;
        markEdited(field);
      }
    }
  }
  arm(openGroups(latest));
  latest = null;
  one("#behind").hidden = true;
}

async function refresh() {
  const presses = pressesBegun;
  if (!isLive || document.hidden || presses !== pressesEnded) return;
  const response = await fetch(location.href);
  if (!response.ok) throw new Error(response.statusText);
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  // A page that was read before a press would bring back what the press has dealt with.
  if (presses !== pressesBegun || Date.now() < armedAt) return;
  one("#waiting").replaceWith(one("#waiting", page));
  update(one("main", page));
}

async function keepRefreshing() {
  one("#stale").hidden = await refresh().then(() => true, () => false);
  setTimeout(keepRefreshing, REFRESH_MS);
}

async function send(form) {
  const body = new URLSearchParams(new FormData(form));
  const request = { method: "POST", headers: { Accept: "application/json" }, body };
  const response = await fetch(form.getAttribute("action"), request).catch(() => null);
  if (response?.ok) return response.json();
  const text = response?.status === 401
    ? "Nothing was done, because you are no longer signed in. Reload the page."
    : "The dashboard did not confirm that, so it may or may not have been done. Check before you try again.";
  return { text, tone: "failed" };
}

async function press(form, group) {
  pressesBegun += 1;
  latest = null;
  one("#behind").hidden = one("#notice").hidden = true;
  enable(group, false);
  const { text, tone } = await send(form);
  Object.assign(one("#notice"), { textContent: text, className: `notice ${tone}`, hidden: false });
  clearTimeout(noticeTimer);
  if (tone === "ok") noticeTimer = setTimeout(() => (one("#notice").hidden = true), NOTICE_MS);
  if (tone === "failed") enable(group, true);
  else close(group, text, tone);
  pressesEnded += 1;
  isLive = true;
}

document.addEventListener("submit", (event) => {
  const group = event.target.closest("[data-key]");
  if (!group) return;
  event.preventDefault();
  const question = event.submitter?.dataset.confirm;
  if (!question || confirm(question)) press(event.target, group);
});
document.addEventListener("input", (event) => event.target.matches("textarea") && markEdited(event.target));
// An edit is what Approve sends, so it cannot be folded out of sight.
document.addEventListener("click", (event) => event.target.closest(".edited summary") && event.preventDefault());
one("#behind").addEventListener("click", catchUp);
setTimeout(keepRefreshing, REFRESH_MS);
