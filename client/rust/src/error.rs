//! The one error type, and the kinds that a caller reacts to differently.

/// The result of anything in this crate that can fail.
pub type Result<T> = std::result::Result<T, Error>;

/// What went wrong, and where.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{}{}", self.place(), printable(&self.message))]
#[non_exhaustive]
pub struct Error {
    /// The kind of failure.
    pub kind: ErrorKind,
    /// The worker's address, if one was involved.
    pub worker: Option<String>,
    /// The envs involved, numbered in the whole vector.
    pub env_ids: Vec<usize>,
    /// The cause. It may hold a peer's text as it came; `Display` escapes control characters.
    pub message: String,
    /// The worker refused an `open` because each env needs a process, which its next `hello` will say.
    pub(crate) needs_smaller_batches: bool,
}

/// The kinds of [`Error`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An env raised an error.
    Env {
        /// The remote error's type, or empty.
        type_name: Box<str>,
        /// The remote traceback as it came, or empty.
        traceback: Box<str>,
    },
    /// A worker did not answer in time, or could not be reached in time.
    Timeout,
    /// A worker or one of its runners died, restarted or shut down.
    WorkerLost,
    /// A worker said no.
    Refused {
        /// The protocol's error code. A failed key handshake is `unauthorized`.
        code: Box<str>,
    },
    /// A peer broke the protocol.
    Protocol,
    /// The caller's mistake. No env was reset or stepped.
    Invalid,
    /// This machine could not give a socket, a thread or random bytes.
    System,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self {
            kind,
            worker: None,
            env_ids: Vec::new(),
            message: message.into(),
            needs_smaller_batches: false,
        }
    }

    pub(crate) fn protocol(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Protocol, message)
    }

    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Invalid, message)
    }

    pub(crate) fn refused(code: &str, message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Refused { code: code.into() }, message)
    }

    pub(crate) fn system(cause: impl std::fmt::Display) -> Self {
        Self::new(ErrorKind::System, cause.to_string())
    }

    /// Names the worker, and the envs unless a more exact list is known already.
    pub(crate) fn at(mut self, worker: &str, env_ids: std::ops::Range<usize>) -> Self {
        self.worker = Some(worker.into());
        if self.env_ids.is_empty() {
            self.env_ids = env_ids.collect();
        }
        self
    }

    pub(crate) fn within(mut self, field: &str) -> Self {
        self.message = format!("{field}: {}", self.message);
        self
    }

    /// Checks are shared by replies and arguments; for an argument, the fault is the caller's.
    pub(crate) fn blame_caller(self) -> Self {
        Self { kind: ErrorKind::Invalid, ..self }
    }

    fn place(&self) -> String {
        match (&self.worker, self.env_ids.as_slice()) {
            (None, _) => String::new(),
            (Some(worker), ids @ [first, .., last]) if ids.len() > 8 => {
                format!("worker {worker}, {} envs from {first} to {last}: ", ids.len())
            }
            (Some(worker), []) => format!("worker {worker}: "),
            (Some(worker), ids) => format!("worker {worker}, envs {ids:?}: "),
        }
    }
}

/// Escapes control characters other than newlines, so that a peer cannot drive the terminal.
pub(crate) fn printable(text: &str) -> String {
    let mut out = String::with_capacity(text.len());
    for c in text.chars() {
        if c.is_control() && c != '\n' {
            out.extend(c.escape_default());
        } else {
            out.push(c);
        }
    }
    out
}
