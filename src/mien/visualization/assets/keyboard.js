// Maps a key press to the name that commands are bound to, on any keyboard layout.

/** Many layouts put these on the digit row. They are view commands, so they must never edit. */
const BOUND_SYMBOLS = new Set("+-=?,.");
/** @type {Record<string, string>} */
const PUNCTUATION_BY_CODE = { Comma: ",", Period: "." };
const NON_LATIN_LETTER = /^(?!\p{Script=Latin})[\p{L}\p{M}]+$/u;

/**
 * Digits, and the letters of other scripts, are named by their position on a US keyboard.
 * @param {{ key: string, code: string }} press
 */
export function resolveKey({ key, code }) {
  if (BOUND_SYMBOLS.has(key)) return key;
  if (/^Digit\d$/.test(code)) return code.slice(-1);
  if (!NON_LATIN_LETTER.test(key)) return key.toLowerCase();
  return /^Key[A-Z]$/.test(code)
    ? code.slice(-1).toLowerCase()
    : (PUNCTUATION_BY_CODE[code] ?? key);
}
