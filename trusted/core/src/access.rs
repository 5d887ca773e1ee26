//! Who may ask for what. Every request passes [`Access::check`], and nothing else decides.

use donjon_protocol::cluster::{ClusterRequest, Item};
use donjon_protocol::crypto::PublicKey;
use donjon_protocol::exec::Exec;
use donjon_protocol::fault::Fault;
use donjon_protocol::grant::{self, Grant, Operation, Permit};
use donjon_protocol::identity::{Identity, Name};
use donjon_protocol::keys::KeyRequest;
use donjon_protocol::session::{LogView, Request};
use donjon_protocol::text::Escaped;
use parking_lot::RwLock;

use donjon_store::Store;

pub const GRANTS: &str = "grants";
const COMMAND: &str = "command";
const CLUSTER: &str = "cluster";
const EXEC: &str = "exec";
const COPY: &str = "cp";
const ROLLBACK: &str = "rollback";
/// These operations would reach a pinned enclave's state without going through its pinned
/// functions.
const NOT_WHEN_PINNED: [&str; 5] = [COMMAND, CLUSTER, EXEC, COPY, ROLLBACK];
const MAX_GRANTS: usize = 1000;
const MAX_PERMITS: usize = 100;

#[derive(Clone)]
pub enum Principal {
    Owner(PublicKey),
    Granted(PublicKey, Name),
    Stranger(PublicKey),
}

impl Principal {
    /// The name in the audit log. A granted caller's name cannot have brackets, so it cannot be
    /// mistaken for the other two.
    pub fn name(&self) -> &str {
        match self {
            Self::Owner(_) => "(owner)",
            Self::Granted(_, name) => name.as_str(),
            Self::Stranger(_) => "(unknown)",
        }
    }
}

/// Who may make a request, besides the owner.
#[derive(Clone, Copy)]
enum OpenTo {
    Never,
    With(Operation),
    /// Any caller. The answer holds only what [`Access::sees`] lets through.
    Filtered,
}

pub struct AccessRule<'a> {
    pub operation: &'static str,
    pub target: &'a str,
    open: OpenTo,
    /// True if the request is for a named enclave, and false if it is for the nameless one of a
    /// run.
    named: bool,
}

#[rustfmt::skip]
pub fn rule(request: &Request) -> AccessRule<'_> {
    use OpenTo::{Filtered, Never, With};
    use Operation::{Audit, Call, Logs};
    let (operation, target, open, named) = match request {
        Request::Call { function, .. }  => ("call",    function.as_str(),     With(Call),  true),
        Request::Direct(_)              => ("direct",  "",                    Filtered,    true),
        Request::Logs(LogView::Crash, _)
                                        => ("logs",    "crash",               Never,       true),
        Request::Logs(..)               => ("logs",    "",                    With(Logs),  true),
        Request::Audit                  => ("audit",   "",                    With(Audit), true),
        Request::Status { .. }          => ("status",  "",                    Never,       true),
        Request::Unlock(keys) if keys.is_restore()
                                        => ("restore", "",                    Never,       true),
        Request::Unlock(_)              => ("unlock",  "",                    Never,       true),
        Request::Endorse(_)             => ("endorse", "",                    Never,       true),
        Request::Deploy { plan: Some(plan), .. } if plan.before.is_some()
                                        => ("deploy",  "before",              Never,       true),
        Request::Deploy { .. }          => ("deploy",  "",                    Never,       true),
        Request::Inspect { .. }         => ("status",  "",                    Never,       true),
        Request::Restart                => ("restart", "",                    Never,       true),
        Request::Rollback { with_data } => (ROLLBACK,  if *with_data { "data" } else { "" },
                                                                              Never,       true),
        Request::Exec(Exec::Program(words, _))
                                        => (EXEC,      program(words),        Never,       true),
        Request::Exec(Exec::CopyOut(_)) => (COPY,      "out",                 Never,       true),
        Request::Exec(Exec::CopyIn(..)) => (COPY,      "in",                  Never,       true),
        Request::Backup(_)              => ("backup",  "",                    Never,       true),
        Request::Grant(grant)           => ("grant",   grant.caller.as_str(), Never,       true),
        Request::Revoke(caller)         => ("revoke",  caller.as_str(),       Never,       true),
        Request::Grants                 => ("grants",  "",                    Never,       true),
        Request::Image(_)               => (COMMAND,   "",                    Never,       true),
        Request::Cluster(request)       => (CLUSTER,   subject(request),      Never,       true),
        Request::Run { .. }             => ("run",     "",                    Never,       false),
        // These have a meaning only within a deploy or a run, which reads them itself.
        Request::Parts(_) | Request::Input(_) | Request::Supply(_) | Request::Resize(_)
        | Request::End                  => ("send",    "",                    Never,       true),
        Request::Key(request)           => return key_rule(request),
    };
    AccessRule { operation, target, open, named }
}

#[rustfmt::skip]
pub fn key_rule(request: &KeyRequest) -> AccessRule<'_> {
    use OpenTo::{Filtered, With};
    use Operation::{Decrypt, Generate, Import, Manage, Sign};
    let (operation, target, open) = match request {
        KeyRequest::Sign { key, .. }    => ("sign",     &*key.label, With(Sign)),
        KeyRequest::Decrypt { key, .. } => ("decrypt",  &*key.label, With(Decrypt)),
        KeyRequest::Generate(new, _)    => ("generate", &*new.label, With(Generate)),
        KeyRequest::Import(new, ..)     => ("import",   &*new.label, With(Import)),
        KeyRequest::Certify(key, _)     => ("certify",  &*key.label, With(Manage)),
        KeyRequest::Delete(key)         => ("delete",   &*key.label, With(Manage)),
        KeyRequest::Describe(label)     => ("describe", &**label,    Filtered),
        KeyRequest::Attest(label)       => ("attest",   &**label,    Filtered),
        KeyRequest::List { .. }         => ("list",     "",          Filtered),
    };
    AccessRule { operation, target, open, named: true }
}

/// Only the program's name is logged. Its arguments may be secrets, which the readers of the audit
/// log are not to see.
fn program(words: &[String]) -> &str {
    words.first().map_or("", String::as_str)
}

fn subject(request: &ClusterRequest) -> &str {
    match request {
        ClusterRequest::Export(item) | ClusterRequest::Import(item, _) => match item {
            Item::Grant(caller) => caller.as_str(),
            Item::Key(label) => label,
            Item::Configuration => "",
        },
        _ => "",
    }
}

pub struct Access {
    identity: Identity,
    /// Callers are served while a change waits to be stored.
    grants: RwLock<Vec<Grant>>,
}

impl Access {
    pub fn new(identity: &Identity) -> Self {
        Self { identity: identity.clone(), grants: RwLock::default() }
    }

    pub fn restore(&self, store: &Store) -> Result<(), Fault> {
        *self.grants.write() = store.value(GRANTS)?;
        Ok(())
    }

    pub fn identify(&self, key: PublicKey) -> Principal {
        if key == self.identity.owner {
            return Principal::Owner(key);
        }
        let grants = self.grants.read();
        let grant = grants.iter().find(|grant| grant.key == key);
        grant
            .map_or(Principal::Stranger(key), |grant| Principal::Granted(key, grant.caller.clone()))
    }

    pub fn check(
        &self,
        caller: &Principal,
        rule: &AccessRule,
        is_member: impl Fn() -> bool,
    ) -> Result<(), Fault> {
        let AccessRule { operation, target, .. } = *rule;
        let permitted = match rule.open {
            OpenTo::Never => matches!(caller, Principal::Owner(_)),
            OpenTo::With(needed) => self.holds(caller, |permit| permit.covers(needed, target)),
            OpenTo::Filtered => self.holds(caller, |_| true),
        };
        let shown = || Escaped(&target.chars().take(256).collect::<String>()).to_string();
        if !permitted {
            return Err(Fault::refused(match rule.open {
                OpenTo::With(needed) if target.is_empty() => {
                    format!("no grant covers {}:*", needed.name())
                }
                OpenTo::With(needed) => format!("no grant covers {}:{}", needed.name(), shown()),
                _ => format!("only the owner may ask for `{operation}`"),
            }));
        }
        let changes_keys = matches!(
            rule.open,
            OpenTo::With(Operation::Generate | Operation::Import | Operation::Manage)
        );
        if changes_keys && !matches!(caller, Principal::Owner(_)) && is_member() {
            return Err(Fault::refused("this is a replica, whose keys only its owner changes"));
        }
        if rule.named != self.identity.name.is_some() {
            return Err(Fault::refused(format!("this enclave was not made for `{operation}`")));
        }
        match (&self.identity.pin, rule.open) {
            (Some(_), _) if NOT_WHEN_PINNED.contains(&operation) => Err(Fault::refused(
                "this enclave is pinned: only its pinned functions reach its state",
            )),
            (Some(pin), OpenTo::With(Operation::Call))
                if !pin.functions.iter().any(|pattern| grant::matches(pattern, target)) =>
            {
                Err(Fault::refused(format!("`{}` is not among the pinned functions", shown())))
            }
            _ => Ok(()),
        }
    }

    /// A caller may know of a key only if it may do something with that key.
    pub fn sees(&self, caller: &Principal, label: &str) -> bool {
        self.holds(caller, |permit| Operation::ON_KEYS.iter().any(|it| permit.covers(*it, label)))
    }

    /// Whether the caller's grant names this function's module without a wildcard. If the enclave
    /// is pinned, the pin must name it too.
    pub fn names_module(&self, caller: &Principal, function: &str) -> bool {
        let names = |pattern: &String| {
            pattern.split_once(':').is_some_and(|(module, _)| !module.contains('*'))
                && grant::matches(pattern, function)
        };
        self.holds(caller, |it| it.operation == Operation::Call && names(&it.pattern))
            && self.identity.pin.as_ref().is_none_or(|pin| pin.functions.iter().any(names))
    }

    /// The patterns of the functions that this key may call.
    pub fn callable(&self, key: &PublicKey) -> Vec<String> {
        let grants = self.grants.read();
        let permits = grants.iter().filter(|grant| grant.key == *key).flat_map(|it| &it.permits);
        permits.filter(|it| it.operation == Operation::Call).map(|it| it.pattern.clone()).collect()
    }

    fn holds(&self, caller: &Principal, suffices: impl Fn(&Permit) -> bool) -> bool {
        match caller {
            Principal::Owner(_) => true,
            Principal::Granted(key, _) => (self.grants.read().iter())
                .any(|grant| grant.key == *key && grant.permits.iter().any(&suffices)),
            Principal::Stranger(_) => false,
        }
    }

    pub fn grants(&self) -> Vec<Grant> {
        self.grants.read().clone()
    }

    /// Adds a grant, in place of any for the same caller.
    pub fn grant(&self, store: &Store, grant: Grant) -> Result<(), Fault> {
        let mut current = self.grants.upgradable_read();
        let mut grants = current.clone();
        grants.retain(|other| other.caller != grant.caller);
        if grants.len() >= MAX_GRANTS || grant.permits.len() > MAX_PERMITS {
            let limits = format!("{MAX_GRANTS} callers with {MAX_PERMITS} permits each");
            return Err(Fault::limit(format!("an enclave may have {limits}")));
        }
        if grant.key == self.identity.owner || grants.iter().any(|other| other.key == grant.key) {
            return Err(Fault::failed("that key is the owner's or another caller's already"));
        }
        grants.push(grant);
        save(store, &grants)?;
        current.with_upgraded(|current| *current = grants);
        Ok(())
    }

    pub fn revoke(&self, store: &Store, caller: &Name) -> Result<(), Fault> {
        let mut current = self.grants.upgradable_read();
        let mut grants = current.clone();
        grants.retain(|grant| grant.caller != *caller);
        if grants.len() == current.len() {
            return Err(Fault::failed(format!(
                "`{caller}` has no grant; `donjon grants` lists them"
            )));
        }
        save(store, &grants).map_err(|fault| Fault {
            message: format!("`{caller}` keeps its grant, since {}", fault.message),
            ..fault
        })?;
        current.with_upgraded(|current| *current = grants);
        Ok(())
    }
}

fn save(store: &Store, grants: &Vec<Grant>) -> Result<(), Fault> {
    store.commit(|change| {
        change.set(GRANTS, grants);
        Ok(())
    })
}
