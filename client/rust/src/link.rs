//! One connection to a worker.
//!
//! ZeroMQ's own reconnection is off: a link that broke is thrown away. So nothing queued reaches a restarted
//! worker unasked, and the monitor, which nobody reads between calls, holds a few events at most.

use std::io::Read;
use std::net::{IpAddr, SocketAddr, TcpStream, ToSocketAddrs};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use zmq::SocketEvent;

use crate::error::{Error, Result};
use crate::keys::Keys;
use crate::wire::Limits;

const DEFAULT_PORT: u16 = 5555;
const GREETING_WAIT: Duration = Duration::from_millis(500);

/// What it takes to reach one worker.
#[derive(Clone)]
pub struct Dialer {
    pub context: zmq::Context,
    pub address: String,
    pub keys: Option<Keys>,
}

/// Why a link is of no more use.
#[derive(Clone, Copy, PartialEq)]
pub enum Break {
    /// Nothing accepted the connection.
    Unreachable,
    /// The peer refused our key, or disagrees on whether there are keys.
    Rejected,
    /// The peer hung up in the handshake, as a worker may for a wrong `server.key` or a client without keys.
    HungUp,
    /// A connection that worked has ended.
    Dropped,
}

/// In order: when a connection ends with several events, the first that is listed here explains it.
const EVENTS: [(SocketEvent, Break); 5] = [
    (SocketEvent::HANDSHAKE_FAILED_AUTH, Break::Rejected),
    (SocketEvent::HANDSHAKE_FAILED_PROTOCOL, Break::Rejected),
    (SocketEvent::HANDSHAKE_FAILED_NO_DETAIL, Break::HungUp),
    (SocketEvent::DISCONNECTED, Break::Dropped),
    (SocketEvent::CLOSED, Break::Unreachable),
];

pub struct Link {
    socket: zmq::Socket,
    monitor: zmq::Socket,
}

fn monitor_endpoint() -> String {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    format!("inproc://monitor-{}", NEXT.fetch_add(1, Ordering::Relaxed))
}

fn zmq_error(error: zmq::Error) -> Error {
    Error::system(format!("ZeroMQ: {error}"))
}

impl Dialer {
    /// Starts to connect. Names are resolved anew each time, as a restarted worker may have moved.
    pub fn dial(&self) -> Result<Link> {
        let endpoint = resolve(&self.address)?;
        let link = self.sockets(endpoint.starts_with("tcp://[")).map_err(zmq_error)?;
        link.socket.connect(&endpoint).map_err(|error| Error::invalid(format!("bad address: {error}")))?;
        Ok(link)
    }

    /// Whether ZeroMQ itself answers at the address. A port forwarder whose worker is still starting hangs up
    /// in the handshake just as a worker with other keys does, but without ZeroMQ's greeting.
    pub fn greets(&self) -> bool {
        let first_byte = |address: &str| {
            let mut stream = TcpStream::connect_timeout(&address.parse().ok()?, GREETING_WAIT).ok()?;
            stream.set_read_timeout(Some(GREETING_WAIT)).ok()?;
            let mut byte = [0];
            stream.read_exact(&mut byte).ok().map(|()| byte[0])
        };
        resolve(&self.address).is_ok_and(|endpoint| {
            endpoint.strip_prefix("tcp://").is_none_or(|address| first_byte(address) == Some(0xff))
        })
    }

    fn sockets(&self, ipv6: bool) -> zmq::Result<Link> {
        let link =
            Link { socket: self.context.socket(zmq::DEALER)?, monitor: self.context.socket(zmq::PAIR)? };
        link.monitor.set_linger(0)?;
        link.socket.set_linger(0)?;
        link.socket.set_reconnect_ivl(-1)?;
        link.socket.set_ipv6(ipv6)?;
        link.socket.set_sndhwm(0)?; // Each batch has one request in flight, which bounds the queue.
        link.socket.set_maxmsgsize(Limits::MAX.bytes as i64)?;
        if let Some(keys) = &self.keys {
            keys.apply(&link.socket)?;
        }
        let endpoint = monitor_endpoint();
        link.socket.monitor(&endpoint, EVENTS.iter().map(|entry| i32::from(entry.0.to_raw())).sum())?;
        link.monitor.connect(&endpoint)?;
        Ok(link)
    }
}

impl Link {
    /// Queues a message. On a broken link it is lost, which [`Self::broken`] then tells.
    pub fn send(&self, header: &[u8]) -> Result<()> {
        without_waiting(|| self.socket.send(header, zmq::DONTWAIT)).map(drop)
    }

    /// The frames of the next message, if one has come.
    pub fn receive(&self) -> Result<Option<Vec<Vec<u8>>>> {
        receive(&self.socket)
    }

    pub fn broken(&self) -> Result<Option<Break>> {
        let mut seen = 0;
        while let Some(event) = receive(&self.monitor)? {
            seen |= event[0].first_chunk().map_or(0, |bytes| u16::from_ne_bytes(*bytes));
        }
        Ok(EVENTS.iter().find(|entry| seen & entry.0.to_raw() != 0).map(|entry| entry.1))
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        // An event for a closed monitor would block ZeroMQ's I/O thread for ever. The binding cannot stop
        // monitoring, but it can replace the monitor with one that wants no events.
        _ = self.socket.monitor(&monitor_endpoint(), 0);
    }
}

/// Waits until one of the links has news or `timeout` has passed. A signal ends the wait early.
pub fn wait<'a>(links: impl Iterator<Item = &'a Link>, timeout: Duration) -> Result<()> {
    let sockets = links.flat_map(|link| [&link.socket, &link.monitor]);
    let mut items: Vec<_> = sockets.map(|socket| socket.as_poll_item(zmq::POLLIN)).collect();
    match zmq::poll(&mut items, timeout.as_micros().div_ceil(1000).min(60_000) as i64) {
        Ok(_) | Err(zmq::Error::EINTR) => Ok(()),
        Err(error) => Err(zmq_error(error)),
    }
}

fn receive(socket: &zmq::Socket) -> Result<Option<Vec<Vec<u8>>>> {
    let mut frames = Vec::new();
    // A message arrives whole, so only its first frame can be missing.
    while let Some(frame) = without_waiting(|| socket.recv_msg(zmq::DONTWAIT))? {
        frames.push(frame.to_vec());
        if !frame.get_more() {
            return Ok(Some(frames));
        }
    }
    Ok(None)
}

fn without_waiting<T>(mut call: impl FnMut() -> zmq::Result<T>) -> Result<Option<T>> {
    loop {
        match call() {
            Ok(value) => return Ok(Some(value)),
            Err(zmq::Error::EAGAIN) => return Ok(None),
            Err(zmq::Error::EINTR) => {}
            Err(error) => return Err(zmq_error(error)),
        }
    }
}

fn resolve(address: &str) -> Result<String> {
    let rest = address.strip_prefix("tcp://").unwrap_or(address);
    if address.starts_with("ipc://") && !address.contains('\0') {
        return Ok(address.into());
    }
    if rest.is_empty() || rest.contains("://") {
        return Err(Error::invalid("an address is host, host:port, tcp://host:port or ipc://path"));
    }
    let found = match rest.trim_matches(['[', ']']).parse::<IpAddr>() {
        Ok(ip) => Ok(vec![SocketAddr::new(ip, DEFAULT_PORT)].into_iter()),
        Err(_) if rest.contains(':') => rest.to_socket_addrs(),
        Err(_) => (rest, DEFAULT_PORT).to_socket_addrs(),
    };
    // IPv4 sorts first, and is what a worker binds by default.
    let first = found.map_err(|error| Error::invalid(format!("cannot resolve the address: {error}")))?.min();
    first.map(|found| format!("tcp://{found}")).ok_or_else(|| Error::invalid("the name has no address"))
}
