//! Files of `NAME=VALUE` lines. Nothing in them is expanded, so a `$` in a password stays one.

use std::collections::BTreeMap;

/// An error names the line, and never a value.
pub fn parse(text: &str) -> Result<BTreeMap<String, String>, String> {
    let mut variables = BTreeMap::new();
    let mut lines = (1..).zip(text.trim_start_matches('\u{feff}').lines());
    while let Some((number, line)) = lines.next() {
        let problem = |what: &str| format!("line {number}: {what}");
        if line.trim_end().contains('\r') {
            return Err(problem("lines end in a lone carriage return; save it with line feeds"));
        }
        let line = line.trim_start();
        if line.is_empty() || line.starts_with('#') {
            continue;
        }
        let assignment = line.strip_prefix("export ").unwrap_or(line).split_once('=');
        let assignment = assignment.map(|(name, value)| (name.trim(), value));
        let (name, value) =
            assignment.filter(|(name, _)| is_name(name)).ok_or(problem("it is not NAME=VALUE"))?;
        let value = match value.trim_start().chars().next() {
            Some(quote @ ('"' | '\'')) => {
                quoted(quote, &value.trim_start()[1..], &mut lines).map_err(problem)?
            }
            _ if value.contains(" #") || value.contains("\t#") => {
                return Err(problem(
                    "a # could begin a comment or be part of the value; quote the value",
                ));
            }
            _ => value.trim().into(),
        };
        variables.insert(name.into(), value);
    }
    Ok(variables)
}

fn is_name(name: &str) -> bool {
    !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || "_.-".contains(c))
}

/// A quoted value may span lines. In double quotes `\n`, `\"`, `\$` and `\\` are escapes.
fn quoted<'a>(
    quote: char,
    mut line: &'a str,
    following: &mut impl Iterator<Item = (usize, &'a str)>,
) -> Result<String, &'static str> {
    let mut value = String::new();
    loop {
        let mut characters = line.chars();
        while let Some(c) = characters.next() {
            match (c, characters.clone().next()) {
                _ if c == quote => {
                    let rest = characters.as_str().trim();
                    let is_end = rest.is_empty() || rest.starts_with('#');
                    return is_end.then_some(value).ok_or("text follows the closing quote");
                }
                ('\\', Some(escaped @ ('n' | '"' | '$' | '\\'))) if quote == '"' => {
                    characters.next();
                    value.push(if escaped == 'n' { '\n' } else { escaped });
                }
                _ => value.push(c),
            }
        }
        value.push('\n');
        line = following.next().ok_or("a quote is never closed")?.1;
    }
}
