//! The requests of a session, each with the type of its answer.

use std::io;

use donjon_protocol::audit::{Batch, Span};
use donjon_protocol::cluster::{ClusterAnswer, ClusterRequest};
use donjon_protocol::crypto::Signed;
use donjon_protocol::deploy::Report;
use donjon_protocol::grant::Grant;
use donjon_protocol::keys::{KeyAnswer, KeyRequest};
use donjon_protocol::log::{Filter, LogEntry};
use donjon_protocol::receipt::Receipt;
use donjon_protocol::session::{Answer, LogView, Request};
use donjon_protocol::value::Value;

use super::Session;
use crate::{Error, Result};

impl Session {
    pub fn key(&mut self, request: KeyRequest) -> Result<KeyAnswer> {
        match self.ask(Request::Key(request))? {
            Answer::Key(answer) => Ok(answer),
            _ => Err(Error::unexpected()),
        }
    }

    pub fn cluster(&mut self, request: ClusterRequest) -> Result<ClusterAnswer> {
        match self.ask(Request::Cluster(request))? {
            Answer::Cluster(answer) => Ok(answer),
            _ => Err(Error::unexpected()),
        }
    }

    /// Exchanges messages that only the image understands. Only the owner may do this.
    pub fn image_command(&mut self, message: Vec<u8>) -> Result<Vec<u8>> {
        match self.ask(Request::Image(message.into()))? {
            Answer::Image(answer) => Ok(answer.into()),
            _ => Err(Error::unexpected()),
        }
    }

    /// For a request whose only good answer is `Done`.
    pub fn command(&mut self, request: Request) -> Result<()> {
        match self.ask(request)? {
            Answer::Done => Ok(()),
            _ => Err(Error::unexpected()),
        }
    }

    pub fn call(
        &mut self,
        function: &str,
        arguments: Vec<Value>,
        receipt: bool,
    ) -> Result<(Value, Option<Receipt>)> {
        match self.ask(Request::Call {
            function: function.into(),
            arguments: Value::List(arguments),
            receipt,
        })? {
            Answer::Returned(value, receipt) => Ok((value, receipt)),
            _ => Err(Error::unexpected()),
        }
    }

    pub fn logs(
        &mut self,
        view: LogView,
        mut print: impl FnMut(&[u8]) -> io::Result<()>,
    ) -> Result<()> {
        let mut answer = self.ask(Request::Logs(view, None))?;
        while let Answer::Output(_, bytes) = answer {
            match print(&bytes) {
                Ok(()) => answer = self.receive()?,
                // A reader that has closed its pipe has seen enough.
                Err(error) if error.kind() == io::ErrorKind::BrokenPipe => break,
                Err(error) => return Err(Error::Input(format!("cannot write the log: {error}"))),
            }
        }
        Ok(())
    }

    /// Passes the log's entries to `visit` in order, and with `follows` all later ones too. The
    /// inner result is that of `visit`.
    pub fn read_log<E>(
        &mut self,
        filter: Filter,
        follows: bool,
        mut visit: impl FnMut(&LogEntry) -> std::result::Result<(), E>,
    ) -> Result<std::result::Result<(), E>> {
        let view = if follows { LogView::Follow } else { LogView::Kept };
        // New entries wait here until the older ones have been shown.
        let (mut answer, mut early) =
            (self.ask(Request::Logs(view, Some(filter)))?, Some(Vec::new()));
        loop {
            let entries = match (answer, &mut early) {
                (Answer::Log { entries, are_new: true }, Some(early)) => {
                    early.extend(entries);
                    Vec::new()
                }
                (Answer::Log { entries, .. }, _) => entries,
                // An image of 0.1.0 knows no times and no filter.
                (Answer::Output(_, bytes), _) => vec![LogEntry { time: 0, bytes }],
                (Answer::Done, _) if follows => early.take().unwrap_or_default(),
                (Answer::Done, _) => return Ok(Ok(())),
                _ => return Err(Error::unexpected()),
            };
            if let Err(error) = entries.iter().try_for_each(&mut visit) {
                return Ok(Err(error));
            }
            answer = self.receive()?;
        }
    }

    /// Not yet checked: see [`donjon_verifier::verify_audit`].
    pub fn audit(&mut self) -> Result<(Vec<Batch>, Signed<Span>)> {
        let (mut batches, mut answer) = (Vec::new(), self.ask(Request::Audit)?);
        loop {
            match answer {
                Answer::AuditBatch(batch) => batches.push(batch),
                Answer::AuditEnd(span) => return Ok((batches, span)),
                _ => return Err(Error::unexpected()),
            }
            answer = self.receive()?;
        }
    }

    /// An image of 0.1.0 has nothing to report.
    pub fn report(&mut self) -> Result<Report> {
        self.inspect(true)
    }

    /// Like [`Session::report`], but it leaves an entry in the audit log.
    pub fn status(&mut self) -> Result<Report> {
        self.inspect(false)
    }

    fn inspect(&mut self, is_routine: bool) -> Result<Report> {
        match self
            .takes_operations()
            .then(|| self.ask(Request::Inspect { is_routine }))
            .transpose()?
        {
            None => Ok(Report::default()),
            Some(Answer::Report(report)) => Ok(*report),
            Some(_) => Err(Error::unexpected()),
        }
    }

    pub fn grants(&mut self) -> Result<Vec<Grant>> {
        match self.ask(Request::Grants)? {
            Answer::Grants(grants) => Ok(grants),
            _ => Err(Error::unexpected()),
        }
    }
}
