//! The shortest history of a tree, with which its journal is rewritten.

use std::collections::VecDeque;

use crate::{Change, Contents, Edit, Node, Number, PAGE, Place, ROOT, Tree};

/// The most that one write holds.
const RUN: usize = 256 << 10;

impl Tree {
    /// Emits the changes that make an empty tree into this one, with the same numbers and times.
    pub fn describe<E>(&self, mut emit: impl FnMut(Change) -> Result<(), E>) -> Result<(), E> {
        let journalled = || self.nodes().filter(|(_, node)| node.is_journalled());
        let mut emit = |node: &Node, edit| emit(Change::Edit(node.changed, edit));
        for (number, node) in journalled().filter(|(number, _)| *number != ROOT) {
            emit(node, Edit::Create(number, node.kind(), node.mode))?;
            if let Ok(contents) = node.contents() {
                describe_contents(number, contents, |edit| emit(node, edit))?;
            }
        }
        self.walk(|place, number, node| emit(node, Edit::Link(number, place)))?;
        // Last, because each link has changed some times.
        journalled().try_for_each(|(number, node)| {
            let (mode, accessed, modified) =
                (Some(node.mode), Some(node.accessed), Some(node.modified));
            emit(node, Edit::Attributes { node: number, mode, accessed, modified })
        })
    }

    /// Visits each name, that of a directory before those in it.
    pub fn walk<E>(
        &self,
        mut visit: impl FnMut(Place, Number, &Node) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut waiting = VecDeque::from([ROOT]);
        while let Some(parent) = waiting.pop_front() {
            let directory = self.node(parent).and_then(Node::directory);
            for (_, name, number) in directory.iter().flat_map(|it| it.entries.after(0)) {
                let Ok(node) = self.node(number) else { continue };
                visit(Place::new(parent, name), number, node)?;
                waiting.extend(node.is_directory().then_some(number));
            }
        }
        Ok(())
    }
}

fn describe_contents<E>(
    number: Number,
    contents: &Contents,
    mut emit: impl FnMut(Edit) -> Result<(), E>,
) -> Result<(), E> {
    emit(Edit::Resize(number, contents.length()))?;
    let mut pages = contents.pages().peekable();
    while let Some((start, first)) = pages.next() {
        let (mut end, mut run) = (start + PAGE, first.unwrap_or_default().to_vec());
        while run.len() < RUN
            && let Some((_, bytes)) =
                pages.next_if(|(at, bytes)| *at == end && bytes.is_some() == first.is_some())
        {
            run.extend_from_slice(bytes.unwrap_or_default());
            end += PAGE;
        }
        emit(match first {
            Some(_) => Edit::Write(number, start, run.into()),
            None => Edit::Allocate(number, start, end.min(i64::MAX as u64)),
        })?;
    }
    Ok(())
}
