//! The options of a vector env, and its layout on the workers.

use std::path::PathBuf;
use std::time::Duration;

use crate::env::VectorEnv;
use crate::error::{Error, Result};
use crate::keys::Keys;
use crate::link::Dialer;
use crate::value::Value;
use crate::worker::{Batch, Timeouts, Worker};

/// A worker's address, and the options that differ for that worker.
#[derive(Clone, Debug)]
pub struct Remote {
    address: String,
    num_envs: Option<usize>,
    processes: Option<usize>,
    seed: Option<u64>,
    timeout: Option<Duration>,
    reset_timeout: Option<Duration>,
}

impl Remote {
    /// The worker at `host`, `host:port`, `tcp://host:port` or `ipc://path`. The default port is 5555.
    pub fn new(address: impl AsRef<str>) -> Self {
        let address = address.as_ref().trim().into();
        Self { address, num_envs: None, processes: None, seed: None, timeout: None, reset_timeout: None }
    }

    /// Puts exactly this many envs on the worker.
    pub fn num_envs(self, num_envs: usize) -> Self {
        Self { num_envs: Some(num_envs), ..self }
    }

    /// Replaces [`Builder::processes`].
    pub fn processes(self, processes: usize) -> Self {
        Self { processes: Some(processes), ..self }
    }

    /// Gives the worker's env `j` the seed `seed + j` at the first reset, unless that names a seed.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed: Some(seed), ..self }
    }

    /// Replaces [`Builder::timeout`].
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// Replaces [`Builder::reset_timeout`].
    pub fn reset_timeout(self, timeout: Duration) -> Self {
        Self { reset_timeout: Some(timeout), ..self }
    }
}

impl<T: AsRef<str>> From<T> for Remote {
    fn from(address: T) -> Self {
        Self::new(address)
    }
}

/// The options for [`VectorEnv::builder`]. A timeout of `Duration::MAX` waits for ever.
#[derive(Clone, Debug)]
#[must_use]
pub struct Builder {
    remotes: Vec<Remote>,
    env: Option<String>,
    kwargs: Value,
    num_envs: Option<usize>,
    processes: Option<usize>,
    seed: Option<u64>,
    timeout: Duration,
    reset_timeout: Option<Duration>,
    connect_timeout: Duration,
    open_timeout: Duration,
    keys: Option<PathBuf>,
    share: bool,
}

impl Builder {
    pub(crate) fn new(remotes: Vec<Remote>) -> Self {
        Self {
            remotes,
            env: None,
            kwargs: Value::Map(Vec::new()),
            num_envs: None,
            processes: None,
            seed: None,
            timeout: Duration::from_secs(60),
            reset_timeout: None,
            connect_timeout: Duration::from_secs(10),
            open_timeout: Duration::from_secs(300),
            keys: std::env::var_os("ZMQVEC_KEYS").filter(|path| !path.is_empty()).map(PathBuf::from),
            share: false,
        }
    }

    /// Picks an env from workers that serve several.
    pub fn env(self, name: impl Into<String>) -> Self {
        Self { env: Some(name.into()), ..self }
    }

    /// Adds an argument for building each env, such as `render_mode` or `max_episode_steps`.
    pub fn kwarg(mut self, name: &str, value: impl Into<Value>) -> Self {
        self.kwargs.set(name, value);
        self
    }

    /// The total, split by the workers' cores within their capacity. The default is what each suggests.
    pub fn num_envs(self, num_envs: usize) -> Self {
        Self { num_envs: Some(num_envs), ..self }
    }

    /// Batches per worker, as far as the worker's limits allow. The default is its cores.
    pub fn processes(self, processes: usize) -> Self {
        Self { processes: Some(processes), ..self }
    }

    /// Gives env `i` the seed `seed + i` at the first reset, unless that names a seed.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed: Some(seed), ..self }
    }

    /// How long a request may take. The default is 60 s.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// How long a reset may take, or a step that resets an env. The default is the timeout.
    pub fn reset_timeout(self, timeout: Duration) -> Self {
        Self { reset_timeout: Some(timeout), ..self }
    }

    /// How long to try to reach a worker. The default is 10 s.
    pub fn connect_timeout(self, connect_timeout: Duration) -> Self {
        Self { connect_timeout, ..self }
    }

    /// How long a worker may take to build a batch. The default is 300 s.
    pub fn open_timeout(self, open_timeout: Duration) -> Self {
        Self { open_timeout, ..self }
    }

    /// The folder that holds `server.key` and `client.key_secret`. The default is `$ZMQVEC_KEYS`.
    pub fn keys(self, folder: impl Into<PathBuf>) -> Self {
        Self { keys: Some(folder.into()), ..self }
    }

    /// Your word that the envs may share everything in a process, such as global generators and variables.
    pub fn share(self, share: bool) -> Self {
        Self { share, ..self }
    }

    /// Reaches the workers and opens the envs. If that fails, whatever was opened is closed again.
    pub fn connect(self) -> Result<VectorEnv> {
        // A worker learns only from an `open` that its envs need a process each, so each may refuse once.
        for _ in &self.remotes {
            match self.open() {
                Err(error) if error.needs_smaller_batches => {}
                result => return result,
            }
        }
        self.open()
    }

    fn open(&self) -> Result<VectorEnv> {
        let mut workers = self.workers()?;
        let mut hellos = Vec::new();
        let mut offers = Vec::new();
        for reply in crate::env::hello(&mut workers, |_| true)? {
            let offer = Offer::read(&reply.fields, self.env.as_deref(), self.share);
            offers.push(offer.map_err(|error| workers[reply.worker].locate(None, error))?);
            hellos.push(reply);
        }
        let mut seeds = Vec::new();
        for (index, count) in self.split(&offers)?.into_iter().enumerate() {
            let (worker, remote, first) = (&mut workers[index], &self.remotes[index], seeds.len());
            let batches = offers[index].batches(count, remote.processes.or(self.processes));
            let batches = batches.map_err(|error| worker.locate(None, error))?;
            let edge = |batch: usize| first + batch * (count / batches) + batch.min(count % batches);
            worker.batches = (0..batches).map(|b| Batch::new(edge(b)..edge(b + 1))).collect::<Result<_>>()?;
            seeds.extend(match remote.seed {
                Some(seed) => crate::env::count_from(Some(seed), 0..count)?,
                None => crate::env::count_from(self.seed, first..first + count)?,
            });
        }
        hellos.retain(|hello| !workers[hello.worker].batches.is_empty());
        let open = Value::map([
            ("env", self.env.clone().map_or(Value::Nil, Value::Str)),
            ("kwargs", self.kwargs.clone()),
            ("share", self.share.into()),
            ("client", format!("zmqvec-rs, pid {}", std::process::id()).into()),
        ]);
        VectorEnv::open(workers, &hellos, open, seeds)
    }

    fn workers(&self) -> Result<Vec<Worker>> {
        if self.remotes.is_empty() {
            return Err(Error::invalid("name at least one worker"));
        }
        let counts = self.remotes.iter().flat_map(|remote| [remote.num_envs, remote.processes]);
        if counts.chain([self.num_envs, self.processes]).flatten().any(|n| !(1..=MAX_ENVS).contains(&n)) {
            return Err(Error::invalid(format!("num_envs and processes must be from 1 to {MAX_ENVS}")));
        }
        let keys = self.keys.as_deref().map(Keys::load).transpose()?;
        let context = zmq::Context::new();
        let worker = |remote: &Remote| {
            let request = remote.timeout.unwrap_or(self.timeout);
            let reset = remote.reset_timeout.or(self.reset_timeout).unwrap_or(request);
            let (connect, open) = (self.connect_timeout, self.open_timeout);
            if [request, reset, connect, open].contains(&Duration::ZERO) {
                return Err(Error::invalid("a timeout must be more than 0"));
            }
            let dialer =
                Dialer { context: context.clone(), address: remote.address.clone(), keys: keys.clone() };
            Ok(Worker::new(dialer, Timeouts { connect, open, request, reset }))
        };
        self.remotes.iter().map(worker).collect()
    }

    /// The number of envs for each worker.
    fn split(&self, offers: &[Offer]) -> Result<Vec<usize>> {
        let pairs = self.remotes.iter().zip(offers);
        let Some(total) = self.num_envs else {
            return Ok(pairs.map(|(remote, offer)| remote.num_envs.unwrap_or(offer.num_envs)).collect());
        };
        let mut counts: Vec<_> = self.remotes.iter().map(|remote| remote.num_envs.unwrap_or(0)).collect();
        let flexible: Vec<_> = (0..counts.len()).filter(|&i| self.remotes[i].num_envs.is_none()).collect();
        let fixed = counts.iter().sum();
        if fixed > total || (fixed < total && flexible.is_empty()) {
            return Err(Error::invalid(format!(
                "num_envs is {total}, but the workers' own add up to {fixed}"
            )));
        }
        for placed in fixed..total {
            let load = |i: usize| counts[i] as f64 / offers[i].cores as f64;
            let open = flexible.iter().copied().filter(|&i| counts[i] < offers[i].capacity);
            let Some(idlest) = open.min_by(|&a, &b| load(a).total_cmp(&load(b))) else {
                let why = offers.iter().find_map(|offer| offer.why_alone.as_deref()).unwrap_or_default();
                return Err(Error::refused(
                    "full",
                    format!("the workers have room for {placed} envs, not {total}{why}"),
                ));
            };
            counts[idlest] += 1;
        }
        Ok(counts)
    }
}

/// Bounds what a wrong number from the caller or a worker can make us allocate.
const MAX_ENVS: usize = 1 << 20;

/// What a worker's `hello` offers for the chosen env.
struct Offer {
    cores: usize,
    num_envs: usize,
    max_batch_envs: usize,
    max_batches: usize,
    capacity: usize,
    /// If each env needs a process, the end of a message about room that says so.
    why_alone: Option<String>,
}

impl Offer {
    fn read(hello: &Value, name: Option<&str>, share: bool) -> Result<Self> {
        let catalog = hello.field("envs", Value::list)?;
        let names = hello.field("envs", |envs| envs.each(|env| env.field("name", Value::text)))?;
        let index = match (name, names.len()) {
            (_, 0) => return Err(Error::protocol("the catalog is empty")),
            (None, 1) => 0,
            (None, _) => return Err(Error::invalid(format!("name an env: the worker serves {names:?}"))),
            (Some(name), _) => names.iter().position(|served| *served == name).ok_or_else(|| {
                Error::refused("unknown_env", format!("the worker serves {names:?}, not {name:?}"))
            })?,
        };
        if hello.optional("draining", Value::flag)? == Some(true) {
            return Err(Error::refused("draining", "the worker is shutting down"));
        }
        let room = |limit: &str, free: &str| -> Result<usize> {
            let limit: usize = hello.field("limits", |limits| limits.field(limit, Value::integer))?;
            let free = hello.optional("free", |map| map.field(free, Value::integer))?;
            Ok(free.unwrap_or(limit).min(limit))
        };
        let mut max_batch_envs = catalog[index].field("max_batch_envs", Value::positive)?;
        let mut max_batches = room("max_batches", "batches")?;
        let mut why_alone = None;
        match catalog[index].optional("alone", Ok)? {
            Some(alone) if share => max_batch_envs = alone.field("max_shared_envs", Value::positive)?,
            Some(alone) => {
                max_batches = max_batches.min(alone.field("max_batches", Value::integer)?);
                let cause = alone.field("cause", Value::text)?;
                why_alone = Some(format!(
                    ". Each needs a process: {cause}. If they may share everything, call share(true)"
                ));
            }
            None => {}
        }
        Ok(Self {
            cores: hello.field("cores", Value::positive)?,
            num_envs: catalog[index].field("num_envs", Value::positive)?,
            max_batch_envs,
            max_batches,
            capacity: room("max_envs", "envs")?.min(max_batches.saturating_mul(max_batch_envs)).min(MAX_ENVS),
            why_alone,
        })
    }

    /// The number of batches that `count` envs are opened in.
    fn batches(&self, count: usize, processes: Option<usize>) -> Result<usize> {
        if count > self.capacity {
            let why = self.why_alone.as_deref().unwrap_or_default();
            return Err(Error::refused(
                "full",
                format!("it has room for {} envs, not {count}{why}", self.capacity),
            ));
        }
        Ok(processes
            .unwrap_or(self.cores)
            .min(count)
            .min(self.max_batches)
            .max(count.div_ceil(self.max_batch_envs)))
    }
}
