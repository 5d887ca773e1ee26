//! For comparing values that have been through JSON or Lua, which lose the order of a map's keys.

use donjon_protocol::encoding::encode;
use donjon_protocol::value::Value;

pub fn sorted(value: &Value) -> Value {
    match value {
        Value::List(items) => Value::List(items.iter().map(sorted).collect()),
        Value::Tuple(items) => Value::Tuple(items.iter().map(sorted).collect()),
        Value::Map(pairs) => {
            let mut pairs: Vec<_> = pairs.iter().map(|(k, v)| (sorted(k), sorted(v))).collect();
            pairs.sort_by_cached_key(encode);
            Value::Map(pairs)
        }
        other => other.clone(),
    }
}
