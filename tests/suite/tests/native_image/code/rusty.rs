use donjon_module::{Call, Result, Value};

/// Keeps its argument, and gives the one before.
fn swap<'a>(call: &Call<'a>) -> Result<Value<'a>> {
    let [new] = &call.arguments()[..] else { return Err("swap takes one value".into()) };
    let old = call.get("value")?;
    call.put("value", new)?;
    Ok(old)
}

fn forget<'a>(call: &Call<'a>) -> Result<Value<'a>> {
    call.log("forgetting");
    call.delete("value")?;
    Ok(true.into())
}

fn overreach<'a>(call: &Call<'a>) -> Result<Value<'a>> {
    call.put(&"k".repeat(2000), &Value::Null)?;
    Ok(Value::Null)
}

fn first<'a>(call: &Call<'a>) -> Result<Value<'a>> {
    Ok(call.arguments().remove(0))
}

donjon_module::functions!(swap, forget, overreach, first);
