//! Converts between a graph of globals and plain data.

use anyhow::{Result, bail, ensure};
use donjon_protocol::lua::state::{Graph, GraphValue, Object, path};
use donjon_protocol::lua::{self, Shape};
use donjon_protocol::value::{MAX_DEPTH, MAX_ITEMS, Value};

/// The globals as one map. Values that are not plain data are added to the graph's `left_behind`.
pub fn of(graph: &mut Graph) -> Result<Value> {
    let left_behind = &mut graph.left_behind;
    let mut walk = Walk { objects: &graph.objects, left_behind, within: Vec::new(), items: 0 };
    Ok(sorted(Value::Map(walk.pairs(&graph.globals, "")?)))
}

/// So that equal globals print alike.
fn sorted(value: Value) -> Value {
    match value {
        Value::List(items) => Value::List(items.into_iter().map(sorted).collect()),
        Value::Map(mut pairs) => {
            pairs.sort_by_cached_key(|(key, _)| donjon_session::json::print(key));
            Value::Map(pairs.into_iter().map(|(key, value)| (key, sorted(value))).collect())
        }
        other => other,
    }
}

struct Walk<'a> {
    objects: &'a [Object],
    left_behind: &'a mut Vec<(String, String)>,
    /// The tables from a global down to here.
    within: Vec<usize>,
    items: usize,
}

impl Walk<'_> {
    fn pairs(
        &mut self,
        pairs: &[(GraphValue, GraphValue)],
        place: &str,
    ) -> Result<Vec<(Value, Value)>> {
        let mut kept = Vec::new();
        for (key, value) in pairs {
            let place = path(place, key);
            kept.extend(self.value(key, &place)?.zip(self.value(value, &place)?));
        }
        Ok(kept)
    }

    fn value(&mut self, item: &GraphValue, place: &str) -> Result<Option<Value>> {
        self.items += 1;
        ensure!(self.items <= MAX_ITEMS, "written out, the globals have over {MAX_ITEMS} items");
        let index = match item {
            GraphValue::Nil | GraphValue::LeftBehind => return Ok(None),
            GraphValue::Bool(truth) => return Ok(Some(Value::Bool(*truth))),
            GraphValue::Integer(number) => return Ok(Some(Value::from(*number))),
            GraphValue::Float(number) => return Ok(Some(lua::float(*number))),
            GraphValue::String(bytes) => return Ok(Some(lua::string(bytes))),
            GraphValue::Object(index) => *index,
        };
        let obstacle = match self.objects.get(index) {
            _ if self.within.contains(&index) => "a cycle",
            _ if self.within.len() + 2 >= MAX_DEPTH => "nested too deep",
            Some(Object::Table(pairs, _)) => {
                self.within.push(index);
                let pairs = self.pairs(pairs, place)?;
                self.within.pop();
                let mut table = lua::Table::default();
                pairs.into_iter().for_each(|(key, item)| table.insert(key, item));
                return Ok(Some(table.into()));
            }
            _ => "not data",
        };
        self.left_behind.push((place.into(), obstacle.into()));
        Ok(None)
    }
}

pub fn graph(globals: &Value) -> Result<Graph> {
    let Value::Map(globals) = globals else { bail!("the JSON is not an object of globals") };
    let mut objects = Vec::new();
    let globals = pairs(globals, &mut objects)?;
    Ok(Graph { globals, objects, ..Graph::default() })
}

fn pairs(
    pairs: &[(Value, Value)],
    objects: &mut Vec<Object>,
) -> Result<Vec<(GraphValue, GraphValue)>> {
    pairs.iter().map(|(key, value)| Ok((item(key, objects)?, item(value, objects)?))).collect()
}

fn item(value: &Value, objects: &mut Vec<Object>) -> Result<GraphValue> {
    let pairs = match Shape::of(value)? {
        Shape::Nil => return Ok(GraphValue::Nil),
        Shape::Bool(truth) => return Ok(GraphValue::Bool(truth)),
        Shape::Integer(number) => return Ok(GraphValue::Integer(number)),
        Shape::Float(number) => return Ok(GraphValue::Float(number)),
        Shape::String(bytes) => return Ok(GraphValue::String(bytes.to_vec().into())),
        Shape::Map(fields) => pairs(fields, objects)?,
        Shape::List(items) => {
            let pair = |(index, value)| Ok((GraphValue::Integer(index), item(value, objects)?));
            (1..).zip(items).map(pair).collect::<Result<_>>()?
        }
    };
    objects.push(Object::Table(pairs, GraphValue::Nil));
    Ok(GraphValue::Object(objects.len() - 1))
}
