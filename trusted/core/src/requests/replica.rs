//! Answers the owner, who forms clusters and carries grants and keys from replica to replica.

use donjon_protocol::cluster::{ClusterAnswer, ClusterRequest, Inventory, Item};
use donjon_protocol::crypto::Digest;
use donjon_protocol::encoding::{decode, encode};
use donjon_protocol::fault::Fault;
use donjon_protocol::grant::Grant;
use zeroize::Zeroizing;

use crate::assembly::Core;
use donjon_store::DerivedCipher;

const LEDGER: &str = "cluster-ledger";

pub fn serve(core: &Core, request: ClusterRequest) -> Result<ClusterAnswer, Fault> {
    // An enclave that runs code is not waited for: its boot may itself wait for the peers that
    // this request brings.
    if !core.identity.kind.runs_code() {
        core.state.wait_until_booted()?;
    }
    match request {
        ClusterRequest::Enrol => return core.cluster.enrol().map(ClusterAnswer::Credentials),
        ClusterRequest::Inventory => return inventory(core).map(ClusterAnswer::Inventory),
        ClusterRequest::Export(item) => {
            return Ok(ClusterAnswer::Parcel(export(core, &item)?.into()));
        }
        ClusterRequest::Import(item, parcel) => import(core, &item, parcel.into())?,
        ClusterRequest::Keep(ledger) => core.state.store()?.replace(LEDGER, &ledger)?,
        ClusterRequest::Recall => {
            let records: Vec<_> = core.state.store()?.read(LEDGER).collect::<Result<_, _>>()?;
            return Ok(ClusterAnswer::Parcel(records.concat().into()));
        }
        ClusterRequest::Share(key) => core.cluster.share(key)?,
        ClusterRequest::Roster(roster) => {
            core.cluster.take_roster(roster, true)?;
            if core.image.wants_restart() {
                return Ok(ClusterAnswer::Restarting);
            }
        }
    }
    Ok(ClusterAnswer::Done)
}

fn inventory(core: &Core) -> Result<Inventory, Fault> {
    let grants = core.callers.access.grants().into_iter();
    let grants = grants.map(|it| (Item::Grant(it.caller.clone()), Digest::of(&encode(&it))));
    let keys = core.image.keys()?.keys()?.into_iter().map(|(label, it)| (Item::Key(label), it));
    let code = core.deployed.newest().map(|it| it.contents.code_digest());
    Ok(grants.chain(keys).chain(code.map(|it| (Item::Configuration, it))).collect())
}

fn cipher(core: &Core, item: &Item) -> Result<DerivedCipher, Fault> {
    core.cluster.cipher("donjon parcel 1", item).ok_or(Fault::refused("this is no replica"))
}

fn export(core: &Core, item: &Item) -> Result<Vec<u8>, Fault> {
    let cipher = cipher(core, item)?;
    let plain = match item {
        Item::Configuration => return core.deployed.newest_file(),
        Item::Key(label) => core.image.keys()?.export_key(label)?,
        Item::Grant(caller) => {
            let grant = core.callers.access.grants().into_iter().find(|it| it.caller == *caller);
            encode(&grant.ok_or_else(|| Fault::missing(format!("{item} is gone")))?).into()
        }
    };
    // There is room for the tag, so that the buffer does not move and leave a plain copy behind.
    let mut parcel = Vec::with_capacity(plain.len() + 64);
    parcel.extend_from_slice(&plain);
    cipher.seal(&[], &mut parcel, 0);
    Ok(parcel)
}

fn import(core: &Core, item: &Item, parcel: Vec<u8>) -> Result<(), Fault> {
    let mut parcel = Zeroizing::new(parcel);
    let plain = cipher(core, item)?.open(&[], &mut parcel);
    let plain = plain.ok_or_else(|| Fault::refused(format!("{item} is not from a replica")))?;
    match item {
        Item::Key(_) => core.image.keys()?.import_key(plain),
        Item::Grant(_) => {
            let grant: Grant = decode(plain).map_err(Fault::failed)?;
            core.callers.grant(core.state.store()?, grant)
        }
        Item::Configuration => Err(Fault::failed("a configuration is deployed")),
    }
}
