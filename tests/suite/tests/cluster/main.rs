//! Clusters on three hosts, each in a network namespace of its own.

mod farm;
mod network;
mod relay;

mod backups;
mod changes;
mod clients;
mod demo;
mod failover;
mod nodes;
mod outsiders;
mod pods;
mod runtimes;
mod shell;
mod sites;
