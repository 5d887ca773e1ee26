use donjon_protocol::lua::Table;
use donjon_protocol::value::Value;
use proptest::prelude::*;
use proptest::sample::Index;

use crate::support::seeded;

/// 1 to n, with the first few in order.
fn positions() -> impl Strategy<Value = Vec<i64>> {
    (0..5i64, 0..5i64).prop_flat_map(|(ordered, others)| {
        let rest = Just(Vec::from_iter(ordered + 1..=ordered + others)).prop_shuffle();
        rest.prop_map(move |rest| (1..=ordered).chain(rest).collect())
    })
}

fn pair(position: i64) -> (Value, Value) {
    (position.into(), Value::Text(position.to_string()))
}

fn table(pairs: impl IntoIterator<Item = (Value, Value)>) -> Value {
    let mut table = Table::default();
    pairs.into_iter().for_each(|(key, item)| table.insert(key, item));
    table.into()
}

proptest! {
    #![proptest_config(seeded(1000))]

    #[test]
    fn keys_from_one_make_a_list_in_whatever_order_they_come(positions in positions()) {
        let items = (1..=positions.len() as i64).map(|position| pair(position).1).collect();
        prop_assert_eq!(table(positions.into_iter().map(pair)), Value::List(items));
    }

    #[test]
    fn any_other_key_makes_a_map_of_every_pair(positions in positions(), at: Index, which: Index) {
        let after_a_gap = positions.len() as i64 + 2;
        let others = [0i64.into(), (-1i64).into(), after_a_gap.into(), Value::Float(1.5), "1".into()];
        let mut pairs = Vec::from_iter(positions.into_iter().map(pair));
        pairs.insert(at.index(pairs.len() + 1), (which.get(&others).clone(), Value::Bool(true)));
        prop_assert_eq!(table(pairs.clone()), Value::Map(pairs));
    }
}
