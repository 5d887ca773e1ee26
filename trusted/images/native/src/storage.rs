//! A library's sealed storage. The core keeps it, and small values are cached here.

use std::collections::BTreeMap;

use donjon_core::ServiceRequest;
use donjon_protocol::encoding::{decode, encode};
use donjon_protocol::fault::Fault;
use donjon_protocol::value::Value;
use donjon_workload::ask;
use parking_lot::{Mutex, RwLock};

const LARGEST_CACHED: usize = 4 << 10;
const MOST_CACHED: usize = 1024;

/// Nothing else writes to the storage, so the cache stays true.
static CACHE: RwLock<BTreeMap<Vec<u8>, Vec<u8>>> = RwLock::new(BTreeMap::new());
/// Held while the core is asked, so that the cache changes in the core's order.
static ASKING: Mutex<()> = Mutex::new(());

/// Null if there is no such key.
pub fn get(key: &[u8]) -> Result<Value, Fault> {
    if let Some(encoded) = CACHE.read().get(key) {
        return decode(encoded).map_err(Fault::state);
    }
    let _in_order = ASKING.lock();
    let encoded = match ask(ServiceRequest::Get(key.to_vec().into()))? {
        Value::Bytes(encoded) => encoded,
        missing => encode(&missing),
    };
    remember(key, &encoded);
    decode(&encoded).map_err(Fault::state)
}

pub fn put(key: &[u8], value: &Value) -> Result<(), Fault> {
    let (encoded, _in_order) = (encode(value), ASKING.lock());
    let small = (encoded.len() <= LARGEST_CACHED).then(|| encoded.clone());
    ask(ServiceRequest::Put(key.to_vec().into(), encoded.into()))?;
    CACHE.write().remove(key);
    small.iter().for_each(|encoded| remember(key, encoded));
    Ok(())
}

pub fn remove(key: &[u8]) -> Result<(), Fault> {
    let _in_order = ASKING.lock();
    ask(ServiceRequest::Delete(key.to_vec().into()))?;
    CACHE.write().remove(key);
    Ok(())
}

fn remember(key: &[u8], encoded: &[u8]) {
    if key.len() + encoded.len() <= LARGEST_CACHED {
        let mut cache = CACHE.write();
        if cache.len() == MOST_CACHED {
            cache.clear();
        }
        cache.insert(key.into(), encoded.into());
    }
}
