//! What an enclave has acknowledged, and so must still hold.

use std::collections::BTreeMap;

/// The code's version, and each value, key and grant, by name.
pub type State = BTreeMap<String, String>;

#[derive(Clone, Debug)]
pub enum NewValue {
    Absent,
    This(String),
    /// A key that is being generated.
    Something,
}

#[derive(Default)]
pub struct Model {
    acknowledged: State,
    /// Sent, and not yet answered. It may or may not have taken effect.
    in_doubt: Option<(String, NewValue)>,
}

impl Model {
    pub fn get(&self, name: &str) -> Option<&String> {
        self.acknowledged.get(name)
    }

    pub fn propose(&mut self, name: &str, change: NewValue) {
        self.in_doubt = Some((name.into(), change));
    }

    pub fn acknowledge(&mut self) {
        match self.in_doubt.take().expect("a change was proposed") {
            (name, NewValue::Absent) => self.acknowledged.remove(&name),
            (name, NewValue::This(value)) => self.acknowledged.insert(name, value),
            (name, NewValue::Something) => panic!("what did {name} become?"),
        };
    }

    /// `found` shows whether the unanswered change took effect. That result must then stay.
    pub fn compare(&mut self, found: State) -> Result<(), String> {
        let in_doubt = self.in_doubt.take();
        for name in self.acknowledged.keys().chain(found.keys()) {
            let change = in_doubt.as_ref().filter(|(doubted, _)| doubted == name).map(|it| &it.1);
            match (self.acknowledged.get(name), found.get(name), change) {
                (was, is, _) if was == is => {}
                (_, None, Some(NewValue::Absent)) | (_, Some(_), Some(NewValue::Something)) => {}
                (_, Some(is), Some(NewValue::This(value))) if is == value => {}
                (Some(was), None, _) => return Err(format!("{name} is lost; it was {was}")),
                (was, is, _) => return Err(format!("{name} is {is:?}, not {was:?} or {change:?}")),
            }
        }
        self.acknowledged = found;
        Ok(())
    }
}

#[test]
fn only_the_change_in_doubt_may_go_either_way() {
    let state =
        |pairs: &[(&str, &str)]| pairs.iter().map(|it| (it.0.into(), it.1.into())).collect();
    let after = |change, found: &[_]| {
        let mut model = Model { acknowledged: state(&[("a", "1"), ("b", "1")]), in_doubt: None };
        model.propose("b", change);
        model.compare(state(found)).is_ok()
    };
    let two = || NewValue::This("2".into());
    assert!(after(two(), &[("a", "1"), ("b", "1")]) && after(two(), &[("a", "1"), ("b", "2")]));
    assert!(after(NewValue::Absent, &[("a", "1")]));
    assert!(!after(two(), &[("a", "1"), ("b", "3")]), "torn");
    assert!(!after(two(), &[("a", "1")]), "neither the old value nor the new");
    assert!(!after(two(), &[("a", "2"), ("b", "2")]), "another changed");
    assert!(!after(NewValue::Absent, &[("b", "1")]), "another was lost");
    assert!(!after(two(), &[("a", "1"), ("b", "1"), ("c", "1")]), "one came back");
}
