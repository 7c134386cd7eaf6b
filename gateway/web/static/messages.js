// The page's wording of the API's errors and warnings, whose own texts are for programmers.

// A problem's `title` is only the HTTP status phrase. These codes get a more specific heading.
const ERROR_TITLES = {
  unauthorized: "Missing or wrong API key",
  forbidden: "Not allowed with this key",
  topology_mismatch: "Different mesh topology",
  source_mismatch: "Different kind of capture",
  unsupported_media: "Unreadable file",
  too_large: "Too large",
  invalid_request: "Invalid request",
  invalid_mesh: "Invalid mesh",
  no_face: "No face found",
  multiple_faces: "Several faces found",
  bad_fit: "Unreliable fit",
  identity_mismatch: "Not the same person",
};

// These replace the API's whole text.
const ERROR_MESSAGES = {
  multiple_faces: "This capture shows several faces. Choose one of them, then try again.",
  identity_mismatch: "This capture shows two people, or someone other than the person who has that name. Nothing was stored.",
  source_mismatch: "This gallery takes only the kind of capture that it was started with. Use that kind, or create another gallery.",
};

// These replace the sentences that name an option, a field or a route.
const ERROR_REMEDIES = {
  bad_fit: "Use a clear, unstretched picture of the face from the front.",
  unsupported_media: "Choose a photo or a video in a common format, such as JPEG or MP4.",
  not_found: "It may have been erased. Reload the page.",
};
const DEFAULT_REMEDY = "Check your input and try again. The request log at the bottom of the page has the server's full answer.";
const THRESHOLD_PATTERN = / \([^()]*\d[^()]*\b(above|below) [^()]*\)/g; // Such as "(sharpness 0.1, below 0.3)".
const API_TERM_PATTERN = /`(?!rilievo )|[a-z]_[a-z]+\b(?!\.\w)|\w=\w|\/v1\/|\b(GET|PUT|POST)\b/;

const WARNING_MESSAGES = {
  occluded: "Part of the face is covered, so its shape there is a guess.",
  high_reprojection_error: "The mesh does not follow the photo closely.",
  atypical_proportions: "The proportions are unusual. Is the photo stretched?",
  low_confidence: "The face is hard to make out. Try a clearer photo from the front.",
  extreme_pose: "The head is turned far, so its hidden side is a guess.",
  small_face: "The face is very small in the photo. Move closer.",
  cropped_face: "Part of the face is outside the photo, so its shape there is a guess.",
  not_human: "This may not be a photo of a real person.",
  child: "This may be a small child. The mesh has an adult's shape, and an adult's size unless you enter the pupil distance.",
  multiple_faces: "There are several faces, and the largest was used.",
  small_head_turn: "The head hardly turns in this video. Turn slowly to both sides for a better shape.",
};

/** Returns the `title` and `message` to show for a problem document, or for a rejected face of a group. */
export function describeProblem({ code, title, detail }) {
  const sentences = detail.replace(THRESHOLD_PATTERN, "").split(/(?<=\.) /);
  const plainSentences = sentences.filter((sentence) => !API_TERM_PATTERN.test(sentence));
  if (plainSentences.length < sentences.length) plainSentences.push(ERROR_REMEDIES[code] ?? DEFAULT_REMEDY);
  return { title: ERROR_TITLES[code] ?? title, message: ERROR_MESSAGES[code] ?? plainSentences.join(" ") };
}

/** Returns the page's text for a warning code, or undefined if the API's text needs no rewording. */
export const getWarningMessage = (code) => WARNING_MESSAGES[code];
