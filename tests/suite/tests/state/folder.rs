//! The data folder against a model, through kills and the rewriting of its journal.

use std::collections::BTreeMap;

use donjon_tests::{Random, eventually};
use serde_json::{Value, json};

use crate::app::{App, call};
use crate::snapshot::size_of;

/// The text of each file. A folder has none.
#[derive(Default)]
struct Model(BTreeMap<String, Option<String>>);

impl Model {
    /// Makes a random change, and gives the step that does the same. Some are not possible.
    fn step(&mut self, random: &mut Random) -> Option<Value> {
        let (path, other) = (self.place(random), self.place(random));
        let text = random.pick(&["a", "bc", "def"]).repeat(1 + random.below(700));
        let offset = random.below(5000);
        Some(match random.below(12) {
            0..=1 => {
                self.file(&path)?.push_str(&text);
                json!(["append", path, text])
            }
            2..=3 => {
                let (file, end) = (self.file(&path)?, offset + text.len());
                resize(file, end.max(file.len()));
                file.replace_range(offset..end, &text);
                json!(["pwrite", path, offset, text])
            }
            4 => {
                resize(self.file(&path)?, offset);
                json!(["truncate", path, offset])
            }
            5 => {
                self.file(&path)?.clone_from(&text);
                json!(["replace", path, text])
            }
            6..=7 if !self.0.contains_key(&path) => {
                self.0.insert(path.clone(), None);
                json!(["folder", path])
            }
            8..=10 if self.can_rename(&path, &other) => {
                let moved = self.take(&path).into_iter();
                self.0.extend(moved.map(|(from, it)| (from.replacen(&path, &other, 1), it)));
                json!(["rename", path, other])
            }
            11 if self.0.len() > 20 && !self.take(&path).is_empty() => json!(["delete", path]),
            _ => return None,
        })
    }

    /// A path in a folder that exists. Names are few and of one letter, so that they meet often.
    fn place(&self, random: &mut Random) -> String {
        let folders = self.0.iter().filter(|(path, text)| text.is_none() && path.len() < 12);
        let folders: Vec<_> = folders.map(|(path, _)| path.as_str()).chain(["tree"]).collect();
        format!("{}/{}", random.pick(&folders), random.pick(&["a", "b", "c", "d"]))
    }

    fn file(&mut self, path: &str) -> Option<&mut String> {
        self.0.entry(path.into()).or_insert(Some(String::new())).as_mut()
    }

    fn can_rename(&self, from: &str, to: &str) -> bool {
        let kinds = (self.0.get(from), self.0.get(to));
        !to.starts_with(from) && matches!(kinds, (Some(_), None) | (Some(Some(_)), Some(Some(_))))
    }

    fn take(&mut self, tree: &str) -> BTreeMap<String, Option<String>> {
        let (taken, kept) =
            std::mem::take(&mut self.0).into_iter().partition(|(path, _)| path.starts_with(tree));
        self.0 = kept;
        taken
    }
}

fn resize(file: &mut String, length: usize) {
    file.truncate(length);
    file.push_str(&"\0".repeat(length - file.len()));
}

#[test]
fn random_changes_survive_kills_and_compaction() {
    const CHURN: u64 = 20 << 20;
    let (app, mut model, mut random) = (App::with_probe(&[]), Model::default(), Random(7));
    app.call("probe:change", json!([[["folder", "tree"]]])).ok();
    for round in 0..5 {
        let mut session = app.session();
        let mut change = |session: &mut _, count| {
            let steps: Vec<_> = (0..count).flat_map(|_| model.step(&mut random)).collect();
            assert_eq!(call(session, "probe:change", json!([steps])).unwrap(), true);
            model.0.len()
        };
        for _ in 0..10 {
            change(&mut session, 20);
        }
        if round % 2 == 1 {
            for _ in 0..CHURN >> 20 {
                let written = call(&mut session, "probe:fill", json!(["churn", 1 << 20]));
                assert_eq!(written.unwrap(), true);
            }
            eventually("the journal is rewritten", || {
                change(&mut session, 5);
                (size_of(&app.sealed()) < CHURN * 3 / 4).then_some(())
            });
        }
        // A step may have deleted nearly all, which would leave nothing to compare.
        while change(&mut session, 20) < 10 {}

        app.kill();
        let found = call(&mut app.session(), "probe:tree", json!([])).unwrap();
        let found: BTreeMap<String, Option<String>> = serde_json::from_value(found).unwrap();
        for path in found.keys().chain(model.0.keys()) {
            assert!(found.get(path) == model.0.get(path), "round {round}: {path} differs");
        }
    }
}
