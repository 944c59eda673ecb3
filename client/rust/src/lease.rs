//! Renewing leases from a thread, while the caller is busy learning: section 7.8 of the protocol.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use crate::error::{Error, Result};
use crate::link::Dialer;

/// Sends a `renew` request several times per lease, until it is dropped.
pub struct Keeper {
    _stop: mpsc::Sender<()>,
}

impl Keeper {
    pub fn start(dialer: Dialer, renew: Vec<u8>, lease_seconds: f64) -> Result<Self> {
        let interval = Duration::from_secs_f64((lease_seconds / 3.0).clamp(0.05, 60.0));
        let (stop, stopped) = mpsc::channel();
        let keep = move || {
            // A new connection each time, so that one that went silent costs a single renewal. Failures and
            // replies are ignored: the next request to a lost batch reports it.
            let mut _link = None;
            while stopped.recv_timeout(interval) == Err(RecvTimeoutError::Timeout) {
                _link = dialer.dial().ok().filter(|link| link.send(&renew).is_ok());
            }
        };
        thread::Builder::new().name("zmqvec-lease".into()).spawn(keep).map_err(Error::system)?;
        Ok(Self { _stop: stop })
    }
}
