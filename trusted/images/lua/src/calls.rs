//! Calls to the functions of deployed scripts, one or many at a time.

use donjon_protocol::fault::{Fault, FaultKind};
use donjon_protocol::lua::{EACH, pack_results};
use donjon_protocol::text::Escaped;
use donjon_protocol::value::Value;
use mlua::{Function, MultiValue};

use crate::c::convert::{AnswerBudget, into_lua};
use crate::c::interrupt::{self, OUT_OF_MEMORY};
use crate::vm::{Vm, fault};

const LONGEST_ERROR: usize = 64 << 10;
/// mlua holds a reference to each argument, and the number of its references is limited.
const MAX_ARGUMENTS: usize = 100_000;

/// A function's results, or what it raised.
type PcallResult = Result<MultiValue, mlua::Value>;

impl Vm {
    pub fn call(&self, name: &str, arguments: &[Value]) -> Result<Value, Fault> {
        let function = self.functions.get(name).ok_or_else(|| self.unknown(name))?;
        let mut budget = AnswerBudget::new();
        self.limited(|| match arguments {
            [Value::Atom(word), batch @ ..] if word == EACH => {
                let outcomes = batch.iter().map(|it| self.call_in_batch(function, it, &mut budget));
                outcomes.collect::<Result<_, _>>().map(Value::List)
            }
            _ => {
                let results =
                    self.apply(function, arguments)?.map_err(|it| self.fault_with_value(&it))?;
                results
                    .iter()
                    .map(|it| budget.take(&self.lua, it))
                    .collect::<Result<_, _>>()
                    .map(pack_results)
            }
        })
    }

    fn call_in_batch(
        &self,
        function: &Function,
        arguments: &Value,
        budget: &mut AnswerBudget,
    ) -> Result<Value, Fault> {
        let Value::List(arguments) = arguments else {
            return Err(Fault::failed("each call of a batch is a list of arguments"));
        };
        budget.spend(0)?;
        let failure = match self.apply(function, arguments)? {
            Ok(results) => match results.iter().map(|it| budget.take(&self.lua, it)).collect() {
                Ok(results) => return Ok(Value::Tuple(results)),
                Err(failure) => failure,
            },
            Err(raised) => match budget.take(&self.lua, &raised) {
                Ok(raised) => return Ok(Value::List(vec![raised])),
                Err(_) => self.describe(&raised),
            },
        };
        if failure.kind == FaultKind::Limit {
            return Err(failure);
        }
        budget.spend(failure.message.len())?;
        Ok(Value::List(vec![Value::Text(failure.message)]))
    }

    fn apply(&self, function: &Function, arguments: &[Value]) -> Result<PcallResult, Fault> {
        if arguments.len() > MAX_ARGUMENTS {
            return Err(Fault::limit(format!("a call takes {MAX_ARGUMENTS} arguments at most")));
        }
        self.protected(function, into_lua(&self.lua, arguments)?)
    }

    /// Calls a function with `pcall`. Only a limit is a fault; an error that the function raises is
    /// a result.
    pub fn protected(
        &self,
        function: &Function,
        arguments: MultiValue,
    ) -> Result<PcallResult, Fault> {
        let called = self.stock.pcall.call((function, arguments));
        let (succeeded, mut results): (bool, MultiValue) = called.map_err(fault)?;
        if succeeded && interrupt::reached().is_none() {
            return Ok(Ok(results));
        }
        let raised = results.pop_front().unwrap_or_default();
        let is_memory = raised.as_string().is_some_and(|it| *it == OUT_OF_MEMORY.to_bytes());
        // If it was the time that ran out, `limited` replaces this fault.
        match is_memory || interrupt::reached().is_some() {
            true => Err(donjon_workload::identity().limits.memory_fault()),
            false => Ok(Err(raised)),
        }
    }

    /// A fault that also carries the raised value, unless the message holds all of it.
    fn fault_with_value(&self, raised: &mlua::Value) -> Fault {
        let whole = match AnswerBudget::new().take(&self.lua, raised) {
            Ok(Value::Text(text)) if text.len() <= LONGEST_ERROR => None,
            // On the wire, a null here would mean that nothing was raised.
            Ok(Value::Null) => Some(pack_results(Vec::new())),
            other => other.ok(),
        };
        Fault { raised: whole.map(Box::new), ..self.describe(raised) }
    }

    /// Describes an error as the `lua` program would.
    pub fn describe(&self, raised: &mlua::Value) -> Fault {
        let metatable = raised.as_table().and_then(mlua::Table::metatable);
        let method = metatable.and_then(|it| it.raw_get::<Function>("__tostring").ok());
        let is_text = raised.is_string() || raised.is_integer() || raised.is_number();
        let text = (is_text || method.is_some()).then(|| self.stock.tostring.call(raised));
        Fault::failed(match text.and_then(mlua::Result::<mlua::LuaString>::ok) {
            Some(text) => {
                let text = text.as_bytes();
                String::from_utf8_lossy(&text[..text.len().min(LONGEST_ERROR)]).into_owned()
            }
            None => format!("(error object is a {} value)", raised.type_name()),
        })
    }

    fn unknown(&self, name: &str) -> Fault {
        // A caller's grant may cover only some of the functions, so none is named.
        let unknown = format!("no deployed script returns a function `{}`", Escaped(name));
        Fault::failed(if self.has_failed_at_boot {
            format!("{unknown}; one failed when the enclave booted, and `donjon logs` says why")
        } else if self.functions.is_empty() {
            "no function has been deployed; `donjon deploy` takes a script".into()
        } else {
            unknown
        })
    }
}
