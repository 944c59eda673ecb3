//! Requests to one worker: ids, deadlines, resending, and what an error does to a batch.
//!
//! Every request that is sent ends as exactly one [`Outcome`] by its deadline. A batch has at most one in
//! flight, and after a failure that leaves its state in doubt it is only ever closed.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::{Duration, Instant};

use crate::error::{Error, ErrorKind, Result, printable};
use crate::lease::Keeper;
use crate::link::{self, Break, Dialer, Link};
use crate::value::Value;
use crate::wire::{self, Limits};

const REDIAL_PAUSE: Duration = Duration::from_millis(100);
/// How often in a row a connection may break before that is taken as the answer.
const MAX_BREAKS: usize = 4;

#[derive(Clone, Copy)]
pub struct Timeouts {
    pub connect: Duration,
    pub open: Duration,
    pub request: Duration,
    pub reset: Duration,
}

pub struct Batch {
    pub id: [u8; 16],
    /// Its envs, numbered in the whole vector.
    pub envs: Range<usize>,
    pub next_request: u64,
    /// Whether the worker may hold it, so that it needs a `close`.
    pub opened: bool,
    /// Whether it can take the next request.
    pub usable: bool,
    /// Whether an env is done, so that the next step resets it.
    pub resetting: bool,
    /// Whether it is known to hold the model of the latest rollout.
    pub has_model: bool,
}

impl Batch {
    pub fn new(envs: Range<usize>) -> Result<Self> {
        let mut id = [0; 16];
        getrandom::fill(&mut id).map_err(Error::system)?;
        Ok(Self {
            id,
            envs,
            next_request: 0,
            opened: false,
            usable: false,
            resetting: false,
            has_model: false,
        })
    }
}

/// An encoded request. Making one changes nothing, so a whole call is checked before any of it is sent.
pub struct Request {
    op: &'static str,
    batch: Option<usize>,
    id: u64,
    header: Vec<u8>,
    timeout: Duration,
    /// How many more messages of `progress` may start the timeout again.
    pub renewals: usize,
}

struct Flight {
    request: Request,
    since: Instant,
    /// Whether it was sent again on a new link after half its time had passed in silence.
    nudged: bool,
}

/// The index of the batch, unless the request named none, and the reply.
pub type Outcome = (Option<usize>, Result<Value>);

pub struct Worker {
    pub dialer: Dialer,
    pub timeouts: Timeouts,
    pub limits: Limits,
    pub features: Vec<String>,
    pub batches: Vec<Batch>,
    pub keeper: Option<Keeper>,
    pub warnings: Vec<String>,
    link: Option<Link>,
    redial_at: Instant,
    breaks: usize,
    flights: Vec<Flight>,
    outcomes: VecDeque<Outcome>,
}

impl Worker {
    pub fn new(dialer: Dialer, timeouts: Timeouts) -> Self {
        Self {
            dialer,
            timeouts,
            limits: Limits::MAX,
            features: Vec::new(),
            batches: Vec::new(),
            keeper: None,
            warnings: Vec::new(),
            link: None,
            redial_at: Instant::now(),
            breaks: 0,
            flights: Vec::new(),
            outcomes: VecDeque::new(),
        }
    }

    pub fn has(&self, feature: &str) -> bool {
        self.features.iter().any(|name| name == feature)
    }

    pub fn locate(&self, batch: Option<usize>, error: Error) -> Error {
        error.at(&self.dialer.address, batch.map_or(0..0, |batch| self.batches[batch].envs.clone()))
    }

    /// Takes the features and limits from a `hello` reply.
    pub fn greet(&mut self, hello: &Value) -> Result<()> {
        self.features = hello.field("features", |names| names.each(|name| name.text().map(str::to_owned)))?;
        self.limits = hello.field("limits", |limits| {
            Ok(Limits {
                bytes: limits.field("max_message_bytes", Value::positive)?.min(Limits::MAX.bytes),
                frames: limits.field("max_frames", Value::integer::<usize>)?.min(Limits::MAX.frames),
                depth: limits.field("max_depth", Value::positive)?.min(Limits::MAX.depth),
                values: limits.field("max_values", Value::positive)?.min(Limits::MAX.values),
            })
        })?;
        Ok(())
    }

    /// Starts to renew the current batches, if `hello` says that they have a lease.
    pub fn keep_leases(&mut self, hello: &Value) -> Result<()> {
        self.keeper = None;
        if self.has("lease") {
            let seconds = hello.field("lease", Value::float)?;
            if seconds.is_nan() {
                return Err(Error::protocol("lease is not a number"));
            }
            let ids = self.batches.iter().map(|batch| Value::Bytes(batch.id.to_vec())).collect();
            let renew =
                self.request("renew", None, Value::map([("batches", Value::List(ids))]), Duration::ZERO)?;
            self.keeper = Some(Keeper::start(self.dialer.clone(), renew.header, seconds)?);
        }
        Ok(())
    }

    pub fn request(
        &self,
        op: &'static str,
        batch: Option<usize>,
        mut fields: Value,
        timeout: Duration,
    ) -> Result<Request> {
        let id = batch.map_or(0, |batch| self.batches[batch].next_request);
        fields.set("v", 1);
        fields.set("op", op);
        fields.set("id", id);
        if let Some(batch) = batch {
            fields.set("batch", Value::Bytes(self.batches[batch].id.to_vec()));
        }
        let header =
            wire::encode(&fields, self.limits).map_err(|error| self.locate(batch, error.within(op)))?;
        Ok(Request { op, batch, id, header, timeout, renewals: 0 })
    }

    pub fn send(&mut self, request: Request) {
        if self.flights.is_empty() {
            self.breaks = 0;
            // A link that broke while idle lost nothing, so any worker can be dialled again.
            self.link.take_if(|link| !matches!(link.broken(), Ok(None)));
        }
        if let Some(batch) = request.batch {
            self.batches[batch].next_request += 1;
            self.batches[batch].opened = true;
        }
        let sent = self.link.as_ref().map_or(Ok(()), |link| link.send(&request.header));
        self.flights.push(Flight { request, since: Instant::now(), nudged: false });
        if let Err(error) = sent.and_then(|()| self.redial()) {
            self.fail_all(&error);
        }
    }

    /// Stops waiting for whatever is in flight.
    pub fn abandon(&mut self) {
        for flight in self.flights.drain(..) {
            if let Some(batch) = flight.request.batch {
                self.batches[batch].usable = false;
            }
        }
        self.outcomes.clear();
    }

    /// Whether all that is in flight may be sent a second time.
    fn can_resend(&self) -> bool {
        self.has("resend") || self.flights.iter().all(|flight| matches!(flight.request.op, "hello" | "close"))
    }

    fn redial(&mut self) -> Result<()> {
        if self.link.is_none() && !self.flights.is_empty() && Instant::now() >= self.redial_at {
            let link = self.dialer.dial().map_err(|mut error| {
                if error.kind == ErrorKind::Invalid && !self.batches.is_empty() {
                    error.kind = ErrorKind::WorkerLost; // The address worked before: its name went away.
                }
                error
            })?;
            self.flights.iter().try_for_each(|flight| link.send(&flight.request.header))?;
            self.link = Some(link);
        }
        Ok(())
    }

    /// Does all that needs no waiting.
    fn advance(&mut self) -> Result<()> {
        // Replies come first: one may have arrived just before a break, or while the caller was away. The count
        // is bounded so that a peer that keeps talking cannot hold off the deadlines.
        let broken = self.link.as_ref().map(Link::broken).transpose()?.flatten();
        for _ in 0..self.flights.len() + self.batches.len() + 1 {
            let Some(frames) = self.link.as_ref().map(Link::receive).transpose()?.flatten() else { break };
            self.accept(frames)?;
        }
        if let Some(cause) = broken {
            self.recover(cause)?;
        }
        let late = |flight: &mut Flight| flight.since.elapsed() >= flight.request.timeout;
        for Flight { request, .. } in self.flights.extract_if(.., late).collect::<Vec<_>>() {
            let hint = if request.op == "hello" { "; is a worker running there?" } else { "" };
            let message = match request.op {
                "rollout" => format!("a step of the rollout did not end within {:?}", request.timeout),
                op => format!("no reply to {op} within {:?}{hint}", request.timeout),
            };
            self.finish(&request, Err(Error::new(ErrorKind::Timeout, message)));
            self.link.take_if(|_| self.flights.is_empty());
        }
        let silent = |flight: &Flight| !flight.nudged && flight.since.elapsed() >= flight.request.timeout / 2;
        if self.flights.iter().any(silent) {
            self.flights.iter_mut().for_each(|flight| flight.nudged = true);
            if self.can_resend() {
                self.link = None;
            }
        }
        self.redial()
    }

    fn recover(&mut self, cause: Break) -> Result<()> {
        self.link = None;
        if self.flights.is_empty() {
            return Ok(());
        }
        self.breaks = if cause == Break::Unreachable { 0 } else { self.breaks + 1 };
        let greeting = self.flights.iter().all(|flight| flight.request.op == "hello");
        let keyed = self.dialer.keys.is_some();
        let refused = |message| Err(Error::refused("unauthorized", message));
        let lost = |message| Err(Error::new(ErrorKind::WorkerLost, message));
        let shunned = cause == Break::HungUp && greeting && self.breaks >= MAX_BREAKS && self.dialer.greets();
        match cause {
            Break::Rejected if keyed => {
                refused("the worker does not allow this client's key, or has no keys")
            }
            _ if shunned && keyed => {
                refused("the handshake failed; server.key is not the worker's, or it has no keys")
            }
            _ if shunned || cause == Break::Rejected => {
                refused("the handshake failed; the worker probably needs keys")
            }
            // The worker may still be starting.
            _ if greeting => {
                self.redial_at = Instant::now() + REDIAL_PAUSE;
                Ok(())
            }
            Break::Unreachable => lost("the worker is gone: nothing accepts connections at its address"),
            _ if self.can_resend() && self.breaks < MAX_BREAKS => Ok(()),
            _ => lost("the connection broke before the reply came"),
        }
    }

    fn accept(&mut self, frames: Vec<Vec<u8>>) -> Result<()> {
        let mut frames = frames.into_iter();
        let reply = wire::decode(&frames.next().unwrap_or_default(), frames.collect(), self.limits)
            .map_err(|error| error.within("malformed reply"))?;
        let op = reply.optional("op", Value::text)?;
        if op == Some("notice") {
            return Ok(());
        }
        let (id, batch) = (reply.optional("id", Value::integer::<u64>)?, reply.optional("batch", Ok)?);
        let same_batch = |request: &Request| {
            batch == request.batch.map(|batch| Value::Bytes(self.batches[batch].id.to_vec())).as_ref()
        };
        if op == Some("progress") {
            let renewable = |flight: &&mut Flight| flight.request.renewals > 0 && same_batch(&flight.request);
            if let Some(flight) = self.flights.iter_mut().find(renewable) {
                flight.request.renewals -= 1;
                (flight.since, flight.nudged, self.breaks) = (Instant::now(), false, 0);
            }
            return Ok(());
        }
        let awaited = |Flight { request, .. }: &Flight| id == Some(request.id) && same_batch(request);
        let Some(index) = self.flights.iter().position(awaited) else {
            if id.is_some() && (batch.is_some() || op == Some("hello")) {
                return Ok(()); // A timeout ends our wait, not the worker's step, so old replies still arrive.
            }
            let error = reply.optional("error", |error| remote_error(error, "", &(0..0)))?;
            return Err(error.unwrap_or_else(|| Error::protocol("a reply does not say what it answers")));
        };
        let request = self.flights.remove(index).request;
        self.breaks = 0;
        let checked = self.check(&request, &reply);
        self.finish(&request, checked.map(|()| reply));
        Ok(())
    }

    fn check(&mut self, request: &Request, reply: &Value) -> Result<()> {
        for warning in reply.optional("warnings", |texts| texts.each(Value::text))?.unwrap_or_default() {
            if self.warnings.len() < 100 {
                self.warnings.push(format!("worker {}: {}", self.dialer.address, printable(warning)));
            }
        }
        let envs = request.batch.map_or(0..0, |batch| self.batches[batch].envs.clone());
        if let Some(error) = reply.optional("error", |error| remote_error(error, request.op, &envs))? {
            return Err(error);
        }
        match (reply.field("v", Value::integer::<i128>)?, reply.field("op", Value::text)?) {
            (1, op) if op == request.op => Ok(()),
            (v, op) => Err(Error::protocol(format!("expected {} of version 1, got {op} of {v}", request.op))),
        }
    }

    fn finish(&mut self, request: &Request, reply: Result<Value>) {
        if let Some(batch) = request.batch {
            let survives = match reply.as_ref().map_err(|error| &error.kind) {
                Ok(_) => true,
                Err(ErrorKind::Env { .. }) => request.op != "open",
                Err(ErrorKind::Refused { code }) => request.op != "open" && USE_UP_THE_ID.contains(&&**code),
                Err(_) => false,
            };
            self.batches[batch].usable = survives && request.op != "close";
            self.batches[batch].opened = request.op != "close";
        }
        let reply = reply.map_err(|error| self.locate(request.batch, error));
        self.outcomes.push_back((request.batch, reply));
    }

    fn fail_all(&mut self, error: &Error) {
        self.link = None;
        let flights = std::mem::take(&mut self.flights);
        let batches = || flights.iter().filter_map(|flight| flight.request.batch);
        let env_ids = batches().flat_map(|batch| self.batches[batch].envs.clone()).collect();
        let error = Error { env_ids, ..error.clone() };
        for flight in &flights {
            self.finish(&flight.request, Err(error.clone()));
        }
        // Whatever the error's code, nobody knows which of these requests used up its id.
        batches().for_each(|batch| self.batches[batch].usable = false);
    }

    /// How long until something is due, if anything is in flight.
    fn patience(&self) -> Option<Duration> {
        let due = |flight: &Flight| {
            let timeout = flight.request.timeout;
            (if flight.nudged { timeout } else { timeout / 2 }).saturating_sub(flight.since.elapsed())
        };
        let due = self.flights.iter().map(due).min()?;
        Some(if self.link.is_some() { due } else { due.min(self.redial_at.duration_since(Instant::now())) })
    }
}

/// Refusals after which the batch takes the next id.
const USE_UP_THE_ID: [&str; 5] = ["bad_request", "unsupported", "not_allowed", "needs_reset", "too_large"];

/// Translates the `error` map of section 6.
fn remote_error(error: &Value, op: &str, envs: &Range<usize>) -> Result<Error> {
    let code = error.field("code", Value::text)?;
    let text = |key| error.optional(key, Value::text).map(Option::unwrap_or_default);
    let message = format!("{code}: {}", text("message")?);
    Ok(match code {
        "env_error" => {
            let kind =
                ErrorKind::Env { type_name: text("type")?.into(), traceback: text("traceback")?.into() };
            let in_vector = |env: &Value| {
                let id = envs.clone().nth(env.integer()?);
                id.ok_or_else(|| Error::protocol("the batch has no such env"))
            };
            let env_ids = error.optional("envs", |envs| envs.each(in_vector))?.unwrap_or_default();
            Error { env_ids, ..Error::new(kind, message) }
        }
        "unsupported" if op == "open" => {
            let needs_smaller_batches = error.optional("alone", Ok)?.is_some();
            Error { needs_smaller_batches, ..Error::refused(code, message) }
        }
        "draining" if op == "open" => Error::refused(code, message),
        "unknown_batch" | "runner_died" | "draining" => Error::new(ErrorKind::WorkerLost, message),
        "bad_message" | "bad_version" | "unknown_op" | "bad_id" | "busy" => Error::protocol(message),
        _ => Error::refused(code, message),
    })
}

/// Waits for the next outcome on any worker, and gives that worker's index. `None` if nothing is in flight.
pub fn next_outcome(workers: &mut [Worker]) -> Option<(usize, Outcome)> {
    loop {
        for (index, worker) in workers.iter_mut().enumerate() {
            if worker.outcomes.is_empty()
                && !worker.flights.is_empty()
                && let Err(error) = worker.advance()
            {
                worker.fail_all(&error);
            }
            if let Some(outcome) = worker.outcomes.pop_front() {
                return Some((index, outcome));
            }
        }
        let timeout = workers.iter().filter_map(Worker::patience).min()?;
        let busy = workers.iter().filter(|worker| !worker.flights.is_empty());
        if let Err(error) = link::wait(busy.filter_map(|worker| worker.link.as_ref()), timeout) {
            workers.iter_mut().for_each(|worker| worker.fail_all(&error));
        }
    }
}

/// A reply, and the indices of its worker and batch.
pub struct Reply {
    pub worker: usize,
    pub batch: Option<usize>,
    pub fields: Value,
}

/// Sends requests, each with its worker's index, and returns the replies in the order of the envs.
///
/// The first failure is returned at once, and the rest stay in flight until [`settle`].
pub fn exchange(workers: &mut [Worker], requests: Vec<(usize, Request)>) -> Result<Vec<Reply>> {
    for (worker, request) in requests {
        workers[worker].send(request);
    }
    let mut replies = Vec::new();
    while let Some((worker, (batch, reply))) = next_outcome(workers) {
        replies.push(Reply { worker, batch, fields: reply? });
    }
    replies.sort_by_key(|reply| (reply.worker, reply.batch));
    Ok(replies)
}

/// Waits for everything in flight, and returns the first failure.
pub fn settle(workers: &mut [Worker]) -> Result<()> {
    let mut result = Ok(());
    while let Some((_, (_, reply))) = next_outcome(workers) {
        result = result.and(reply.map(drop));
    }
    result
}
