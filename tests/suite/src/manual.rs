//! The pages of the manual, as fenced blocks and the comments that mark them.
//! `docs/maintaining.md` lists the marks.

use crate::checkout;

pub struct Page {
    pub path: String,
    pub pieces: Vec<Piece>,
    /// All that is outside the blocks and the marks.
    pub prose: String,
}

pub enum Piece {
    /// Commands that provide what the page supposes its reader to have, or that check a result.
    Hidden {
        line: usize,
        script: String,
    },
    Block(Block),
}

pub struct Block {
    pub line: usize,
    pub language: String,
    /// The comment on the line before it.
    pub mark: Option<String>,
    pub text: String,
}

impl Page {
    /// `path` is from the top of the checkout.
    pub fn read(path: &str) -> Self {
        Self::parse(path, &std::fs::read_to_string(checkout().join(path)).unwrap())
    }

    pub fn parse(path: &str, text: &str) -> Self {
        let mut page = Self { path: path.into(), pieces: Vec::new(), prose: String::new() };
        let (mut lines, mut mark) = ((1..).zip(text.lines()), None);
        while let Some((line, text)) = lines.next() {
            if let Some(language) = text.trim_start().strip_prefix("```") {
                let body = lines.by_ref().take_while(|(_, it)| it.trim_start() != "```");
                let text = body.map(|(_, it)| format!("{it}\n")).collect();
                let (language, mark) = (language.into(), mark.take());
                page.pieces.push(Piece::Block(Block { line, language, mark, text }));
                continue;
            }
            assert!(mark.is_none(), "{path}:{line}: the mark above is not followed by a block");
            match text.strip_prefix("<!-- ").and_then(|it| it.strip_suffix(" -->")) {
                Some(comment) => match comment.strip_prefix("test: ") {
                    Some(script) => page.pieces.push(Piece::Hidden { line, script: script.into() }),
                    None => mark = Some(comment.into()),
                },
                None => page.prose.extend([text, "\n"]),
            }
        }
        page
    }

    pub fn blocks(&self) -> impl Iterator<Item = &Block> {
        self.pieces.iter().filter_map(|piece| match piece {
            Piece::Block(block) => Some(block),
            Piece::Hidden { .. } => None,
        })
    }

    /// The text of the first block that holds `words`.
    #[track_caller]
    pub fn block(&self, words: &str) -> String {
        let found = self.blocks().find(|block| block.text.contains(words));
        found.unwrap_or_else(|| panic!("no block of {} holds `{words}`", self.path)).text.clone()
    }
}
