//! Text on its way in from files and out to a terminal.

use std::borrow::Cow;

/// Escapes all but printable ASCII, so that text from a stranger cannot drive a terminal or
/// forge a line of a message.
pub fn printable(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for character in text.chars() {
        match character {
            ' '..='~' => escaped.push(character),
            _ => escaped.extend(character.escape_default()),
        }
    }
    escaped
}

/// Decodes UTF-8, or whatever a byte-order mark announces.
pub(crate) fn decode(bytes: &[u8]) -> Option<Cow<'_, str>> {
    let (text, _, malformed) = encoding_rs::UTF_8.decode(bytes);
    (!malformed).then_some(text)
}

/// Decodes hex in either case, with any white space and an optional `0x`.
pub(crate) fn from_hex(text: &str) -> Result<Vec<u8>, hex::FromHexError> {
    hex::decode(hex_digits(text))
}

pub(crate) fn hex_digits(text: &str) -> String {
    let text = text.trim_start();
    let digits = text.strip_prefix("0x").or_else(|| text.strip_prefix("0X")).unwrap_or(text);
    digits.split_whitespace().collect()
}
