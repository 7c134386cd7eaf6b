// Entry point: sign-in, sign-out and tab navigation.

import { runAction, showError } from "./activity.js";
import { ProblemError, sendRequest, setApiKey } from "./api.js";
import { deleteFits } from "./cached-fits.js";
import { getElement, onSubmit } from "./dom.js";
import { openFaceTab } from "./face-tab.js";
import { setSelectedGallery } from "./galleries.js";
import { openGalleryTab } from "./gallery-tab.js";

const KEY_ENTRY = `rilievo-key:${location.pathname}`;
const TABS = [
  { hash: "#faces", id: "face", open: openFaceTab },
  { hash: "#galleries", id: "gallery", open: openGalleryTab },
];
const KEY_CHECK_INTERVAL_MS = 5000;
const SIGN_OUT_TIMEOUT_MS = 10_000;
const SIGNED_OUT_MESSAGE =
  "The session has expired, the server was restarted, or the API key was revoked. " +
  "Open the link that `rilievo serve` printed when it last started, or paste an API key.";
const signOutChannel = new BroadcastChannel(`rilievo-sign-out:${location.pathname}`);
let activeKey = null;

function renderPage() {
  const isSignedIn = Boolean(activeKey);
  const activeTab = TABS.find(({ hash }) => hash === location.hash) ?? TABS[0];
  getElement("sign-in").hidden = isSignedIn;
  for (const id of ["tabs", "sign-out", "activity"]) getElement(id).hidden = !isSignedIn;
  for (const link of getElement("tabs").children) link.ariaCurrent = link.hash === activeTab.hash ? "page" : null;
  for (const tab of TABS) getElement(tab.id).hidden = !isSignedIn || tab !== activeTab;
  if (isSignedIn) activeTab.open();
  else getElement("key").focus();
}

function setKey(key) {
  setApiKey(key ?? "");
  activeKey = key;
  renderPage();
}

function removeStoredKey() {
  for (const storage of [sessionStorage, localStorage]) storage.removeItem(KEY_ENTRY);
}

/** Redeems the sign-in ticket in the URL fragment, if there is one, and activates the stored key. */
async function restoreSession() {
  const ticket = new URLSearchParams(location.hash.slice(1)).get("ticket");
  if (ticket) {
    history.replaceState(null, "", location.pathname);
    try {
      const { key } = await sendRequest({ method: "POST", path: "page/session", body: ticket });
      removeStoredKey();
      // A session key expires, so tabs may share it. A pasted API key stays in its tab's sessionStorage.
      localStorage.setItem(KEY_ENTRY, key);
    } catch (error) {
      if (!getStoredKey()) showError(error);
    }
  }
  if (history.state?.keyRejected && !getStoredKey()) {
    showError(new ProblemError("Signed out", SIGNED_OUT_MESSAGE));
  }
  history.replaceState(null, "");
  setKey(getStoredKey());
}

const getStoredKey = () => sessionStorage.getItem(KEY_ENTRY) ?? localStorage.getItem(KEY_ENTRY);

onSubmit(getElement("sign-in"), () =>
  runAction("Sign in", async (callApi) => {
    const key = getElement("key").value.trim();
    setApiKey(key);
    await callApi({ path: "v1/models" });
    sessionStorage.setItem(KEY_ENTRY, key);
    getElement("key").value = "";
    setKey(key);
  }),
);

/** Hides the page at once. The reload that follows discards every photo, mesh and name in this tab's memory. */
function hidePage() {
  activeKey = null;
  document.body.hidden = true;
}

async function signOut() {
  if (!activeKey) return;
  hidePage();
  removeStoredKey();
  setSelectedGallery(null);
  const timeout = new Promise((resolve) => setTimeout(resolve, SIGN_OUT_TIMEOUT_MS));
  // A fit that cannot be deleted now keeps its stored id, for "Forget this face" after the next sign-in.
  await Promise.race([deleteFits(sendRequest), timeout]).catch(() => {});
  await sendRequest({ method: "DELETE", path: "page/session" }).catch(() => {});
  location.reload();
}

function handleRejectedKey() {
  if (!activeKey) return;
  // Another tab may have stored a newer key, which stays.
  for (const storage of [sessionStorage, localStorage]) if (storage.getItem(KEY_ENTRY) === activeKey) storage.removeItem(KEY_ENTRY);
  hidePage();
  history.replaceState({ keyRejected: true }, "");
  location.reload();
}

/** An idle tab makes no API call, and would otherwise keep a face on screen after its key expires or is revoked. */
function checkKey() {
  if (!activeKey || document.hidden) return;
  sendRequest({ path: "page/key" }).catch((error) => error.code === "unauthorized" && handleRejectedKey());
}

getElement("sign-out").onclick = () => {
  signOutChannel.postMessage(null);
  signOut();
};
signOutChannel.onmessage = signOut;
addEventListener("signed-out", handleRejectedKey);
document.addEventListener("visibilitychange", checkKey);
setInterval(checkKey, KEY_CHECK_INTERVAL_MS);
addEventListener("hashchange", restoreSession);
restoreSession();
