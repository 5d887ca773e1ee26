//! Reads flags as `vm.args` and `ERL_FLAGS` hold them.

use donjon_protocol::fault::Fault;

use crate::Variables;

/// Splits at white space. Quotes and backslashes keep words together, and `#` starts a comment.
pub fn words(text: &str) -> Result<Vec<String>, Fault> {
    let mut words = Vec::new();
    let mut word: Option<String> = None;
    let mut quote = None;
    let mut characters = text.trim_start_matches('\u{feff}').chars();
    while let Some(c) = characters.next() {
        match (quote, c) {
            (Some(open), c) if c == open => quote = None,
            (None, '"' | '\'') => (quote, _) = (Some(c), word.get_or_insert_default()),
            (None, '\\') => word.get_or_insert_default().extend(characters.next()),
            (None, '#') => {
                words.extend(word.take());
                characters.find(|c| *c == '\n');
            }
            (None, c) if c.is_ascii_whitespace() => words.extend(word.take()),
            (_, c) => word.get_or_insert_default().push(c),
        }
    }
    if quote.is_some() {
        return Err(Fault::failed("a quote in the emulator's flags is never closed"));
    }
    words.extend(word);
    Ok(words)
}

/// Replaces `${NAME}` and `${NAME:-default}`, as the start script of a rebar3 release does.
pub fn substitute(template: &str, variables: &Variables) -> String {
    let mut text = String::new();
    let mut rest = template;
    while let Some((before, after)) = rest.split_once("${")
        && let Some((reference, after)) = after.split_once('}')
    {
        let (name, default) = reference.split_once(":-").unwrap_or((reference, ""));
        let value = variables.get(name).filter(|value| !value.is_empty());
        text.extend([before, value.map_or(default, String::as_str)]);
        rest = after;
    }
    text + rest
}
