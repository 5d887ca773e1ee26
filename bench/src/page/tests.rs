use donjon_tests::Machine;

use super::*;
use crate::figure::Target;
use crate::figure::tests::figure;
use crate::rig::PROCESS;

struct Checkout(Machine);

impl Checkout {
    fn new() -> Self {
        let folder = Machine::default();
        ["bench", "docs"].iter().for_each(|it| fs::create_dir(folder.path(it)).unwrap());
        Self(folder)
    }

    fn open(&self) -> Result<Page, String> {
        Page::open(Path::new(&self.0.path("")))
    }

    fn run(&self, group: &str, machine: &str, figures: Vec<Figure>) {
        let conditions = Conditions { date: "2026-01-02".into(), machine: machine.into() };
        let tables = vec![Table { title: "a table".into(), platform: PROCESS.into(), figures }];
        self.open().unwrap().update(group, Run { conditions, stolen: 0.064, tables }).unwrap();
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.0.path(name)).unwrap()
    }
}

#[test]
fn verdicts_are_counted_and_shown_and_a_miss_is_drawn_past_the_target() {
    let checkout = Checkout::new();
    let figures = vec![
        figure("quick & <good>", 1.0, 2.0, Target::Ratio(1.0)),
        figure("slow", 3.0, 2.0, Target::Ratio(1.0)),
        Figure { noise: None, ..figure("once", 1.0, 2.0, Target::Ratio(1.0)) },
        figure("reported", 9.0, 2.0, Target::None),
    ];
    checkout.run("call", "a box", figures);

    let text = checkout.read(TEXT);
    assert!(
        text.contains("3 targets, 1 are met, 1 missed and 1 not resolved. Not measured: `w"),
        "{text}"
    );
    assert!(text.contains("Measured on 2026-01-02, with a box."), "{text}");
    assert!(text.contains("Group `call`, with 6% of the cores' time stolen."), "{text}");
    let row =
        "| slow | 3.00 s | 2.00 s, peer | 1.50 (1.50–1.50) | 1.00 (1.00–1.00) | 1.00, **missed** |";
    assert!(text.contains(row) && text.contains("| 0.50 |  | 1.00, not resolved |"), "{text}");
    assert!(!text.contains('{'), "{text}");

    let chart = checkout.read(CHART);
    let number_after = |start: &str| -> f64 {
        let rest = chart.split_once(start).unwrap_or_else(|| panic!("{start}: {chart}")).1;
        rest.split(['"', ' ']).next().unwrap().parse().unwrap()
    };
    let target = number_after(r#"class="target" x1=""#);
    assert!(number_after(r#"quick &amp; &lt;good></title><circle cx=""#) < target);
    assert!(number_after(r#"slow</title><path d="M"#) > target);
    assert!(chart.contains("once</title><rect") && !chart.contains("reported"));
}

#[test]
fn a_run_replaces_only_the_groups_that_it_measured() {
    let checkout = Checkout::new();
    let one = |what| vec![figure(what, 1.0, 2.0, Target::Ratio(1.0))];
    checkout.run("call", "a box", one("the first call"));
    checkout.run("gramine", "a box", one("under the library OS"));
    checkout.run("call", "a crate", one("the second call"));
    checkout.run("gramine", "a crate", vec![]);

    let text = checkout.read(TEXT);
    assert!(text.contains("the second call") && !text.contains("the first call"), "{text}");
    assert!(text.contains("under the library OS"), "{text}");
    assert!(text.contains("- `call`: measured on 2026-01-02, with a crate."), "{text}");
    assert!(text.contains("- `gramine`: measured on 2026-01-02, with a box."), "{text}");
}

#[test]
fn figures_that_cannot_be_read_are_not_written_over() {
    let checkout = Checkout::new();
    for contents in ["<<<<<<<", r#"{"version": 1, "groups": {}}"#] {
        checkout.0.file(FIGURES, contents);
        assert!(checkout.open().is_err_and(|why| why.contains("restore it")));
    }
}
