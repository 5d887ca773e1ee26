//! The page's Markdown.

use super::{Conditions, Run, Section};
use crate::figure::{Figure, Table};
use crate::rig::PROCESS;

const TEMPLATE: &str = include_str!("performance.md");
const HEADINGS: &str = "| Donjon | peer | ratio | target |\n|---|---|---|---|---|";

pub fn write(sections: &[Section]) -> String {
    TEMPLATE
        .replace("{summary}", &summary(sections))
        .replace("{misses}\n\n", &misses(sections))
        .replace("{conditions}", &conditions(sections))
        .replace("{sections}", &sections.iter().map(section).collect::<Vec<_>>().join("\n\n"))
}

fn summary(sections: &[Section]) -> String {
    let figures = sections.iter().flat_map(|(_, run)| *run).flat_map(Run::figures);
    let judged: Vec<_> = figures.filter(|it| it.share_of_target().is_some()).collect();
    let met = judged.iter().filter(|it| !it.is_missed()).count();
    let unmeasured = sections.iter().filter(|(_, run)| run.is_none());
    let unmeasured: Vec<_> = unmeasured.map(|(group, _)| format!("`{}`", group.name)).collect();
    let rest = match unmeasured.join(", ") {
        names if names.is_empty() => names,
        names => format!(" Not measured: {names}."),
    };
    format!("{met} of {} targets are met.{rest}", judged.len())
}

fn misses(sections: &[Section]) -> String {
    let mut rows = String::new();
    for (group, run) in sections {
        let tables = run.map_or(&[][..], |run| &run.tables);
        for table in tables {
            let within =
                if tables.len() > 1 { format!(" ({})", table.title) } else { String::new() };
            for figure in table.figures.iter().filter(|it| it.is_missed()) {
                let what = format!("{}: {}{within}", group.title, figure.what);
                rows += &row(&Figure { what, ..figure.clone() });
            }
        }
    }
    if rows.is_empty() { rows } else { format!("| missed {HEADINGS}{rows}\n\n") }
}

fn conditions(sections: &[Section]) -> String {
    let mut distinct = Vec::<(&Conditions, Vec<&str>)>::new();
    for (name, run) in sections.iter().filter_map(|(group, run)| Some((group.name, (*run)?))) {
        match distinct.iter_mut().find(|(conditions, _)| **conditions == run.conditions) {
            Some((_, names)) => names.push(name),
            None => distinct.push((&run.conditions, vec![name])),
        }
    }
    let lines = distinct.iter().map(|(Conditions { date, machine }, names)| match distinct.len() {
        1 => format!("Measured on {date}, with {machine}."),
        _ => format!("- `{}`: measured on {date}, with {machine}.", names.join("`, `")),
    });
    lines.collect::<Vec<_>>().join("\n")
}

fn section((group, run): &Section) -> String {
    let tables =
        run.map_or(vec!["Not measured.".into()], |it| it.tables.iter().map(table).collect());
    let stolen = match run.map_or(0.0, |it| (100.0 * it.stolen).round()) {
        0.0 => String::new(),
        percent => format!(", with {percent}% of the cores' time stolen"),
    };
    format!(
        "## {}\n\nGroup `{}`{stolen}. {}\n\n{}",
        group.title,
        group.name,
        group.about,
        tables.join("\n\n")
    )
}

fn table(Table { title, platform, figures }: &Table) -> String {
    let platform = if platform == PROCESS { String::new() } else { format!(" ({platform})") };
    format!("| {title}{platform} {HEADINGS}{}", figures.iter().map(row).collect::<String>())
}

fn row(figure: &Figure) -> String {
    let [what, ours, peer, ratio, target] = figure.cells();
    let target = if figure.is_missed() { format!("**{target}, missed**") } else { target };
    format!("\n| {what} | {ours} | {peer} | {ratio} | {target} |")
}
