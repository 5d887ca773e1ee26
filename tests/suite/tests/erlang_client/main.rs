//! Enclaves as Erlang and Elixir programs use them: by the NIF, by a node, and from inside.

mod rig;

mod inside;
mod keys;
mod nif;
mod node;
mod projects;
