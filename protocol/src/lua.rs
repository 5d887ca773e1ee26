//! How Lua's values cross as [`Value`]s, and how its code and its globals are named and carried.

pub mod state;

use crate::fault::Fault;
use crate::value::Value;

/// An atom that, placed before lists of arguments, asks for one call with each list. The answer is
/// a list with one outcome for each call: a tuple of the results, or a list that holds what was
/// raised.
pub const EACH: &str = "each";
const NO_RESULTS: &str = "nil";
const NOT_FINITE: [(&str, f64); 3] =
    [("inf", f64::INFINITY), ("-inf", f64::NEG_INFINITY), ("nan", f64::NAN)];

pub fn float(number: f64) -> Value {
    let is_it = |(_, it): &&(&str, f64)| *it == number || it.is_nan() && number.is_nan();
    let name = NOT_FINITE.iter().find(is_it);
    name.map_or(Value::Float(number), |(name, _)| Value::Atom((*name).into()))
}

pub fn string(bytes: &[u8]) -> Value {
    str::from_utf8(bytes).map_or_else(|_| Value::Bytes(bytes.into()), Value::from)
}

/// Collects the pairs of a Lua table, whose keys are distinct. It becomes a list if the keys are 1
/// to n, and a map otherwise.
#[derive(Default)]
pub struct Table {
    /// The items that arrived first, with the keys 1, 2 and so on. Lua yields most lists entirely
    /// in this order.
    in_order: Vec<Value>,
    rest: Vec<(Value, Value)>,
}

impl Table {
    #[inline]
    pub fn insert(&mut self, key: Value, item: Value) {
        if self.rest.is_empty() && position(&key) == self.in_order.len() + 1 {
            self.in_order.push(item);
        } else {
            self.rest.push((key, item));
        }
    }
}

impl From<Table> for Value {
    fn from(Table { mut in_order, mut rest }: Table) -> Self {
        let positions = 1..=in_order.len() + rest.len();
        if !rest.iter().all(|(key, _)| positions.contains(&position(key))) {
            return Self::Map((1..).map(Self::from).zip(in_order).chain(rest).collect());
        }
        rest.sort_unstable_by_key(|(key, _)| position(key));
        in_order.extend(rest.into_iter().map(|(_, item)| item));
        Self::List(in_order)
    }
}

/// The position in a list that this key stands for, or 0 if it cannot be one.
#[inline]
fn position(key: &Value) -> usize {
    match key {
        Value::Integer(number) => usize::try_from(i128::from(*number)).unwrap_or(0),
        _ => 0,
    }
}

/// Makes one value of a call's results. A single result stays as it is. In JSON, several results
/// show as a list, and no result shows as `null`.
pub fn pack_results(mut results: Vec<Value>) -> Value {
    match results.len() {
        0 => Value::Atom(NO_RESULTS.into()),
        1 => results.remove(0),
        _ => Value::Tuple(results),
    }
}

pub fn unpack_results(packed: Value) -> Vec<Value> {
    match packed {
        Value::Atom(name) if name == NO_RESULTS => Vec::new(),
        Value::Tuple(results) => results,
        one => vec![one],
    }
}

/// What a value is to Lua.
pub enum Shape<'a> {
    Nil,
    Bool(bool),
    Integer(i64),
    Float(f64),
    String(&'a [u8]),
    List(&'a [Value]),
    Map(&'a [(Value, Value)]),
}

impl<'a> Shape<'a> {
    pub fn of(value: &'a Value) -> Result<Self, Fault> {
        let too_large = || Fault::failed("an integer does not fit Lua's 64 bits; send it as text");
        Ok(match value {
            Value::Null => Self::Nil,
            Value::Bool(truth) => Self::Bool(*truth),
            Value::Integer(it) => Self::Integer(i64::try_from(*it).map_err(|_| too_large())?),
            Value::Bignum { .. } => return Err(too_large()),
            Value::Float(number) => Self::Float(*number),
            Value::Text(text) => Self::String(text.as_bytes()),
            Value::Bytes(bytes) => Self::String(bytes),
            Value::List(items) | Value::Tuple(items) => Self::List(items),
            Value::Map(pairs) => Self::Map(pairs),
            Value::Atom(name) if name == NO_RESULTS => Self::Nil,
            Value::Atom(name) => match NOT_FINITE.iter().find(|(it, _)| it == name) {
                Some((_, number)) => Self::Float(*number),
                None => Self::String(name.as_bytes()),
            },
            Value::Term(_) => {
                return Err(Fault::failed(
                    "Lua has no form for this Erlang term, or it is nested too deep",
                ));
            }
        })
    }
}

/// What a file in a workload's code is, by the name that it has there.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Code<'a> {
    /// The script that is run or deployed, by its file name.
    Script(&'a str),
    /// By the name that `require` is given, with dots.
    Module(&'a str),
    CModule(&'a str),
}

impl<'a> Code<'a> {
    pub fn of(name: &'a str) -> Self {
        match name.split_once(':') {
            Some(("module", name)) => Self::Module(name),
            Some(("c-module", name)) => Self::CModule(name),
            _ => Self::Script(name),
        }
    }

    pub fn name(self) -> String {
        match self {
            Self::Script(name) => name.into(),
            Self::Module(name) => format!("module:{name}"),
            Self::CModule(name) => format!("c-module:{name}"),
        }
    }
}

/// Gives the name with its slashes turned into dots, or `None` for a name that could lead out of a
/// search path's folder.
pub fn module_name(name: &[u8]) -> Option<String> {
    let name = str::from_utf8(name).ok().filter(|name| name.len() <= 200)?.replace('/', ".");
    let is_plain = |c: char| c.is_alphanumeric() || "_-+".contains(c);
    name.split('.').all(|step| !step.is_empty() && step.chars().all(is_plain)).then_some(name)
}
