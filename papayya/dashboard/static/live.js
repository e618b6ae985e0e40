// Presses buttons and keeps a page current, without ever moving a button or losing what a person has typed.
// A refresh also keeps the keyboard's focus, and how far the window and the elements in it are scrolled.
//
// An element with data-key holds the buttons for one thing, such as a call that waits for approval.
// Once that thing is dealt with, here or elsewhere, the element is closed and stays where it is.
"use strict";

const REFRESH_MS = 2000;
// A button that has just appeared is disabled for this long, in case a press was meant for what was there.
const ARMING_MS = 1500;
// A notice of success is shown for this long. Any other notice stays until the next press.
const NOTICE_MS = 20000;

const TOGGLE = "[type=checkbox], [type=radio]";
const TYPING = `textarea:focus, input:focus:not(${TOGGLE})`;
// Where a browser cannot tell whether a select's list is open, a select that has the focus counts as open.
const OPEN_SELECT = CSS.supports("selector(select:open)") ? "select:open" : "select:focus";

const one = (selector, within = document) => within.querySelector(selector);
const all = (selector, within = document) => [...within.querySelectorAll(selector)];
const openGroups = (main) => all("[data-key]:not(.closed)", main);
const fieldsOf = (within) => all("textarea, select, input:not([type=hidden])", within);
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
  if (!("original" in field.dataset)) return;
  field.closest("[data-key]")?.classList.toggle("edited", field.value !== field.dataset.original);
}

function isInUse(main) {
  const typed = openGroups(main).flatMap(fieldsOf).some(isChanged);
  const busy = all(`details[open], ${TYPING}, ${OPEN_SELECT}, [data-key] button:focus-visible, :active`, main);
  return typed || busy.some((element) => !element.closest(".closed")) || !getSelection().isCollapsed;
}

function isChanged(field) {
  if (field.matches("select")) {
    const options = [...field.options];
    if (field.multiple) return options.some((option) => option.selected !== option.defaultSelected);
    const given = options.findLast((option) => option.defaultSelected);
    return field.selectedOptions[0] !== (given ?? options.find((option) => !option.disabled));
  }
  return field.matches(TOGGLE) ? field.checked !== field.defaultChecked : field.value !== field.defaultValue;
}

function copyValue(old, field) {
  if (field.matches("select")) {
    const chosen = [...old.selectedOptions];
    const isListed = (option, list) => [...list].some((other) => other.value === option.value);
    const missing = chosen.filter((option) => !isListed(option, field.options));
    field.append(...missing.map(({ text, value }) => new Option(text, value)));
    for (const option of field.options) option.selected = isListed(option, chosen);
  } else if (field.matches(TOGGLE)) field.checked = old.checked;
  else field.value = old.value;
}

// Describes an element by what it is and where it belongs, leaving out the figures that a refresh changes.
function nameOf(element) {
  const section = element.closest(".card, .tabs, .facts, .title");
  const heading = section && one("h3, th", section)?.firstChild?.textContent;
  const own = ["id", "name", "href"].map((attribute) => element.getAttribute(attribute));
  const form = element.closest("form")?.getAttribute("action");
  const choice = element.matches(TOGGLE) && element.value;
  const key = element.closest("[data-key]")?.dataset.key;
  return JSON.stringify([key, section?.classList[0], heading, form, own, choice]);
}

// The element of the fresh page that stands for this one, if there is one.
function twinOf(element, main, fresh) {
  const name = nameOf(element);
  const alike = (page) => all(element.localName, page).filter((other) => nameOf(other) === name);
  return alike(fresh)[alike(main).indexOf(element)];
}

// A link that the fresh page lacks passes the focus to the link in its place. A button never does.
function heirOf(element, main, fresh) {
  if (!element.matches("a")) return undefined;
  const links = all("a", fresh);
  return links[all("a", main).indexOf(element)] ?? links.at(-1);
}

// Puts the fresh page in place of the shown one, with the same focus, scrolling and entries in its fields.
// Returns a function that undoes this.
function swap(main, fresh) {
  const [left, top] = [scrollX, scrollY];
  const focused = main.contains(document.activeElement) && document.activeElement;
  const scrolled = all("*", main).filter((element) => element.scrollLeft || element.scrollTop);
  const offsets = scrolled.map((element) => [element.scrollLeft, element.scrollTop]);
  const settle = (focusTarget, scrollers) => {
    if (focusTarget) focusTarget.focus({ preventScroll: true });
    scrollers.forEach((element, index) => element?.scrollTo(...offsets[index]));
    if (scrollX !== left || scrollY !== top) scrollTo(left, top);
  };
  for (const old of fieldsOf(main).filter((field) => !field.closest(".closed"))) {
    const field = twinOf(old, main, fresh);
    if (!field || !(isChanged(old) || isChanged(field))) continue;
    copyValue(old, field);
    markEdited(field);
    if (field.matches("details textarea")) field.closest("details").open = true;
  }
  const heir = focused && (twinOf(focused, main, fresh) ?? heirOf(focused, main, fresh));
  const twins = scrolled.map((element) => twinOf(element, main, fresh));
  main.replaceWith(fresh);
  settle(heir, twins);
  return () => {
    fresh.replaceWith(main);
    settle(focused, scrolled);
  };
}

// What a group's buttons would do, and where on the screen they are.
function placeOf(group) {
  const boxes = all("button", group).map((button) => button.getBoundingClientRect());
  return `${addressesOf(group)} ${boxes.map((box) => [box.left, box.top].map(Math.round))}`;
}

// Shows the fresh page and returns true, unless that would move or change a button that can be pressed.
function replaceIfSteady(main, fresh) {
  const before = openGroups(main).map(placeOf);
  const html = fresh.innerHTML;
  const undo = swap(main, fresh);
  const after = openGroups(fresh).map(placeOf);
  if (!before.every((place) => after.includes(place))) {
    undo();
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
  shown = latest.innerHTML;
  swap(one("main"), latest);
  arm(openGroups(latest));
  latest = null;
  one("#behind").hidden = true;
}

// A proxy that signs people in may redirect to its own page, so requests do not follow redirects.
const isSignedOut = (response) => response.status === 401 || response.type === "opaqueredirect";

async function refresh() {
  const presses = pressesBegun;
  if (!isLive || document.hidden || presses !== pressesEnded) return;
  const response = await fetch(location.href, { redirect: "manual" });
  one("#signed-out").hidden = !isSignedOut(response);
  if (isSignedOut(response)) return;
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
  const request = { method: "POST", headers: { Accept: "application/json" }, body, redirect: "manual" };
  const response = await fetch(form.getAttribute("action"), request).catch(() => null);
  const failed = (text) => ({ text, tone: "failed" });
  if (response) one("#signed-out").hidden = !isSignedOut(response);
  if (response && isSignedOut(response)) {
    return failed("Nothing was done, because your sign-in had expired. Sign in, and then do it again.");
  }
  const notice = await response?.json().catch(() => null);
  if (notice?.text && notice.tone) return notice;
  return failed(response?.status === 403
    ? "Nothing was done, because the request was refused. Your sign-in may have expired."
    : "The dashboard did not confirm that, so it may or may not have been done. Check before you try again.");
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
