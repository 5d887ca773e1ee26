//! What a page asks its reader to do.

use donjon_tests::checkout;
use donjon_tests::manual::{Block, Page, Piece};

pub enum Step<'a> {
    Run {
        script: &'a str,
        status: i32,
    },
    Save {
        path: &'a str,
        text: &'a str,
    },
    /// What the last commands printed: on standard output, or on standard error if they failed.
    Compare(&'a str),
}

/// Each with its line.
pub fn steps(page: &Page) -> Result<Vec<(usize, Step<'_>)>, String> {
    let steps = page.pieces.iter().filter_map(|piece| match piece {
        Piece::Hidden { line, script } => Some(Ok((*line, Step::Run { script, status: 0 }))),
        Piece::Block(block) => step(block)
            .map(|step| Some((block.line, step?)))
            .map_err(|fault| format!("{}:{}: {fault}", page.path, block.line))
            .transpose(),
    });
    steps.collect()
}

fn step(block: &Block) -> Result<Option<Step<'_>>, String> {
    let text = &block.text;
    let mark = block.mark.as_deref().map(|mark| mark.split_once(": ").unwrap_or((mark, "")));
    Ok(match (block.language.as_str(), mark) {
        ("sh", None) => Some(Step::Run { script: text, status: 0 }),
        ("sh", Some(("status", status))) => {
            let status = status.parse().map_err(|_| "the status is no number")?;
            Some(Step::Run { script: text, status })
        }
        ("text", Some(("output", ""))) => Some(Step::Compare(text)),
        (_, Some(("file", path))) => Some(Step::Save { path, text }),
        (_, Some(("run by", test))) if checkout().join(test).is_file() => None,
        (_, Some(("run by", test))) => return Err(format!("there is no {test}")),
        (_, Some(("not run", reason))) if !reason.is_empty() => None,
        ("text", None) => None,
        _ => return Err("nothing runs this block; see the marks in docs/maintaining.md".into()),
    })
}

/// In `shown`, an ellipsis stands for any text, and white space for any white space.
pub fn matches(shown: &str, printed: &str) -> bool {
    let plain = |text: &str| text.split_whitespace().collect::<Vec<_>>().join(" ");
    let printed = plain(printed);
    let parts: Vec<_> = shown.split('…').map(plain).collect();
    let [first, middle @ .., last] = &parts[..] else { return parts[0] == printed };
    let after = |rest, part| str::split_once(rest, part).map(|(_, after)| after);
    let rest = printed.strip_prefix(first).and_then(|rest| middle.iter().try_fold(rest, after));
    rest.is_some_and(|rest| rest.ends_with(last))
}
