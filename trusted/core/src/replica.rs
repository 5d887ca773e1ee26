//! Answers the owner, who forms clusters and carries grants and keys from replica to replica.

use donjon_protocol::cluster::{ClusterAnswer, ClusterRequest, Inventory, Item};
use donjon_protocol::crypto::Digest;
use donjon_protocol::encoding::{decode, encode};
use donjon_protocol::fault::Fault;
use donjon_protocol::grant::Grant;
use zeroize::Zeroizing;

use crate::{Enclave, deploy};
use donjon_store::DerivedCipher;

const LEDGER: &str = "cluster-ledger";

pub fn serve(enclave: &Enclave, request: ClusterRequest) -> Result<ClusterAnswer, Fault> {
    // A node may be waiting, as it boots, for the peers that a roster would bring.
    if !enclave.identity.kind.runs_code() {
        enclave.wait_until_booted()?;
    }
    match request {
        ClusterRequest::Enrol => return enclave.enrol().map(ClusterAnswer::Credentials),
        ClusterRequest::Inventory => return inventory(enclave).map(ClusterAnswer::Inventory),
        ClusterRequest::Export(item) => {
            return Ok(ClusterAnswer::Parcel(export(enclave, &item)?.into()));
        }
        ClusterRequest::Import(item, parcel) => import(enclave, &item, parcel.into())?,
        ClusterRequest::Keep(ledger) => enclave.store()?.replace(LEDGER, &ledger)?,
        ClusterRequest::Recall => {
            let records: Vec<_> = enclave.store()?.read(LEDGER).collect::<Result<_, _>>()?;
            return Ok(ClusterAnswer::Parcel(records.concat().into()));
        }
        ClusterRequest::Share(key) => enclave.share(key)?,
        ClusterRequest::Roster(roster) => {
            enclave.take_roster(roster, true)?;
            if enclave.image.wants_restart() {
                return Ok(ClusterAnswer::Restarting);
            }
        }
    }
    Ok(ClusterAnswer::Done)
}

fn inventory(enclave: &Enclave) -> Result<Inventory, Fault> {
    let grants = enclave.access.grants().into_iter();
    let grants = grants.map(|it| (Item::Grant(it.caller.clone()), Digest::of(&encode(&it))));
    let keys = enclave.image.keys()?.into_iter().map(|(label, it)| (Item::Key(label), it));
    let code = enclave.deployments.lock().last().map(|it| it.contents.code_digest());
    Ok(grants.chain(keys).chain(code.map(|it| (Item::Configuration, it))).collect())
}

fn cipher(enclave: &Enclave, item: &Item) -> Result<DerivedCipher, Fault> {
    enclave.cluster.cipher("donjon parcel 1", item).ok_or(Fault::refused("this is no replica"))
}

fn export(enclave: &Enclave, item: &Item) -> Result<Vec<u8>, Fault> {
    let cipher = cipher(enclave, item)?;
    let plain = match item {
        Item::Configuration => return deploy::newest_file(enclave),
        Item::Key(label) => enclave.image.export_key(label)?,
        Item::Grant(caller) => {
            let grant = enclave.access.grants().into_iter().find(|it| it.caller == *caller);
            encode(&grant.ok_or_else(|| Fault::missing(format!("{item} is gone")))?).into()
        }
    };
    // With room for the tag, so that no plain copy is left behind by a move.
    let mut parcel = Vec::with_capacity(plain.len() + 64);
    parcel.extend_from_slice(&plain);
    cipher.seal(&[], &mut parcel, 0);
    Ok(parcel)
}

fn import(enclave: &Enclave, item: &Item, parcel: Vec<u8>) -> Result<(), Fault> {
    let mut parcel = Zeroizing::new(parcel);
    let plain = cipher(enclave, item)?.open(&[], &mut parcel);
    let plain = plain.ok_or_else(|| Fault::refused(format!("{item} is not from a replica")))?;
    match item {
        Item::Key(_) => enclave.image.import_key(plain),
        Item::Grant(_) => {
            let grant: Grant = decode(plain).map_err(Fault::failed)?;
            enclave.regrant(|store| enclave.access.grant(store, grant))
        }
        Item::Configuration => Err(Fault::failed("a configuration is deployed")),
    }
}
