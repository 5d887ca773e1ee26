//! `donjon shell`: the Erlang shell or IEx, a line at a time.

use std::io::{self, BufRead, IsTerminal, Write};
use std::process::ExitCode;

use anyhow::{Result, bail, ensure};
use donjon_local_files::MAX_TEXT;
use donjon_protocol::crypto::Nonce;
use donjon_protocol::encoding::{decode, encode};
use donjon_protocol::identity::{Kind, Name};
use donjon_protocol::value::Value;

use crate::context::Context;
use crate::terminal::{self, notice};

pub fn shell(context: &Context, name: &Name, erlang: bool) -> Result<ExitCode> {
    let (enclave, mut session) = context.open(name)?;
    let kind = session.attested().identity.kind;
    ensure!(
        kind == Kind::Beam,
        "`{name}` is a {kind} enclave, and only a beam enclave has a shell"
    );
    if session.report()?.is_crash_looping {
        notice(format!(
            "`{name}` keeps crashing, so it has no node to open a shell in; this is `sh` in its place"
        ));
        return super::exec::exec(context, name, vec!["sh".into()]);
    }
    let wants_iex = (erlang && session.takes_operations()).then_some(Value::Bool(false));
    let (id, mut input) = (Value::Text(Nonce::random().to_string()), Value::Null);
    let (mut stdin, mut stdout) = (io::stdin().lock(), io::stdout().lock());
    loop {
        let answer = session.image_command(encode(&Value::List(
            [id.clone(), input].into_iter().chain(wants_iex.clone()).collect(),
        )))?;
        let Value::List(answer) = decode(&answer)? else {
            bail!("the shell's answer is malformed")
        };
        for text in &answer {
            match text {
                Value::Text(text) if stdout.is_terminal() => {
                    write!(stdout, "{}", terminal::harmless(text))?
                }
                Value::Text(text) => write!(stdout, "{text}")?,
                _ => {}
            }
        }
        stdout.flush()?;
        let mut line = String::new();
        input = match answer.last() {
            Some(Value::Null) => Value::Null,
            Some(Value::Text(_)) if read_line(&mut stdin, &mut line)? == 0 => Value::Bool(false),
            Some(Value::Text(_)) => {
                Value::Text(line.trim_end_matches(['\r', '\n']).to_owned() + "\n")
            }
            _ => break,
        };
    }
    writeln!(stdout)?;
    enclave.remember(&mut session, false)?;
    Ok(ExitCode::SUCCESS)
}

fn read_line(input: impl BufRead, line: &mut String) -> Result<usize> {
    let length = input.take(MAX_TEXT + 1).read_line(line)?;
    anyhow::ensure!(length as u64 <= MAX_TEXT, "a line for the shell is larger than 1M");
    Ok(length)
}
