//! Many batches on many workers as one vector env.

use std::fmt;
use std::ops::Range;
use std::time::Duration;

use crate::array::Element;
use crate::builder::{Builder, Remote};
use crate::error::{Error, Result};
use crate::infos;
use crate::rollout::{Part, Rollout};
use crate::space::Space;
use crate::value::Value;
use crate::worker::{Batch, Reply, Request, Worker, exchange, settle};

const CLOSE_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_ROLLOUT_STEPS: usize = 1 << 20;
/// The longest that a batch is asked to go without saying that its rollout goes on.
const MAX_PROGRESS: Duration = Duration::from_secs(1);

/// What [`VectorEnv::reset`] returns.
#[derive(Clone, Debug, PartialEq)]
pub struct Reset {
    /// Columns in the observation space, with one row per env.
    pub obs: Value,
    /// One map per env.
    pub infos: Vec<Value>,
}

/// What [`VectorEnv::step`] returns. Each field has one row per env.
#[derive(Clone, Debug, PartialEq)]
pub struct Step {
    /// Columns in the observation space.
    pub obs: Value,
    /// The rewards.
    pub rewards: Vec<f64>,
    /// Whether the episode reached a terminal state.
    pub terminations: Vec<bool>,
    /// Whether the episode was cut short.
    pub truncations: Vec<bool>,
    /// One map per env.
    pub infos: Vec<Value>,
}

/// Envs on one or more workers, numbered in the order of the workers. Dropping it closes them.
pub struct VectorEnv {
    pool: Pool,
    spaces: Spaces,
    metadata: Value,
    num_envs: usize,
    /// For the first reset; all `None` after it.
    first_seeds: Vec<Option<u64>>,
    needs_reset: bool,
    /// That of the latest rollout.
    model: Vec<u8>,
}

struct Spaces {
    observation: Space,
    action: Space,
}

/// The workers, and what it takes to open a batch on them.
struct Pool {
    workers: Vec<Worker>,
    open: Value,
}

impl VectorEnv {
    /// Starts to describe a vector env on `workers`, which are addresses or [`Remote`]s.
    pub fn builder(workers: impl IntoIterator<Item = impl Into<Remote>>) -> Builder {
        Builder::new(workers.into_iter().map(Into::into).collect())
    }

    pub(crate) fn open(
        workers: Vec<Worker>,
        hellos: &[Reply],
        open: Value,
        first_seeds: Vec<Option<u64>>,
    ) -> Result<Self> {
        let mut pool = Pool { workers, open };
        let mut replies = pool.open_batches(hellos)?;
        let spaces = pool.read(&mut replies[0], |fields, _| Spaces::read(fields))?;
        for reply in &mut replies {
            pool.read(reply, |fields, _| spaces.check(fields))?;
        }
        let metadata = match replies[0].fields.take("metadata") {
            Value::Nil => Value::Map(Vec::new()),
            metadata => metadata,
        };
        Ok(Self {
            pool,
            spaces,
            metadata,
            num_envs: first_seeds.len(),
            first_seeds,
            needs_reset: true,
            model: Vec::new(),
        })
    }

    /// The number of envs on all workers together.
    pub fn num_envs(&self) -> usize {
        self.num_envs
    }

    /// The observation space of one env.
    pub fn single_observation_space(&self) -> &Space {
        &self.spaces.observation
    }

    /// The action space of one env.
    pub fn single_action_space(&self) -> &Space {
        &self.spaces.action
    }

    /// The first env's metadata: a map with keys such as `render_fps`.
    pub fn metadata(&self) -> &Value {
        &self.metadata
    }

    /// The workers' warnings since the last call, at most 100 from each, safe to print.
    pub fn take_warnings(&mut self) -> Vec<String> {
        self.pool.workers.iter_mut().flat_map(|worker| std::mem::take(&mut worker.warnings)).collect()
    }

    /// Resets every env. With a seed, env `i` gets `seed + i`.
    ///
    /// Without one, the first reset uses the seeds of the [`Builder`] and the [`Remote`]s, and later resets go
    /// on with each env's random stream. Batches that failed are replaced first; their envs are new, and have
    /// no stream to go on with.
    pub fn reset(&mut self, seed: Option<u64>) -> Result<Reset> {
        let seeds =
            if seed.is_some() { count_from(seed, 0..self.num_envs)? } else { self.first_seeds.clone() };
        self.reset_each(&seeds, &vec![Value::Nil; self.num_envs])
    }

    /// Like [`Self::reset`], with a seed or none, and a map of options or nil, for each env.
    pub fn reset_each(&mut self, seeds: &[Option<u64>], options: &[Value]) -> Result<Reset> {
        let (n, lengths) = (self.num_envs, (seeds.len(), options.len()));
        if lengths != (n, n) {
            return Err(Error::invalid(format!("expected {n} seeds and {n} options, got {lengths:?}")));
        }
        if let Some(wrong) = options.iter().find(|options| !matches!(options, Value::Nil | Value::Map(_))) {
            return Err(wrong.mismatch("a map or nil").within("options").blame_caller());
        }
        self.repair()?;
        let requests = self.pool.requests("reset", |worker, batch| {
            let seeds = seeds[batch.envs.clone()].iter().map(|seed| seed.map_or(Value::Nil, Value::from));
            let options = Value::List(options[batch.envs.clone()].to_vec());
            (
                Value::map([("seeds", Value::List(seeds.collect())), ("options", options)]),
                worker.timeouts.reset,
            )
        })?;
        self.needs_reset = true;
        let mut reset = Reset { obs: Value::Nil, infos: Vec::new() };
        for mut reply in exchange(&mut self.pool.workers, requests)? {
            self.pool.read(&mut reply, |fields, batch| {
                batch.resetting = false;
                self.spaces.gather(fields, batch.envs.len(), &mut reset.obs, &mut reset.infos)
            })?;
        }
        self.first_seeds.fill(None);
        self.needs_reset = false;
        Ok(reset)
    }

    /// Steps every env. `actions` holds columns in the action space, with exactly its dtypes.
    ///
    /// An env whose episode ended in the step before ignores its action and is reset, with reward 0. After any
    /// error but [`Invalid`](crate::ErrorKind::Invalid), call [`Self::reset`] before the next step.
    pub fn step(&mut self, actions: impl Into<Value>) -> Result<Step> {
        let space = &self.spaces.action;
        let actions = space.columns(actions.into(), self.num_envs);
        let actions = actions.map_err(|error| error.within("actions").blame_caller())?;
        self.pool.ready("step", self.needs_reset)?;
        let requests = self.pool.requests("step", |worker, batch| {
            let timeout = if batch.resetting { worker.timeouts.reset } else { worker.timeouts.request };
            (Value::map([("actions", space.rows(&actions, &batch.envs))]), timeout)
        })?;
        self.needs_reset = true;
        let mut step = Step {
            obs: Value::Nil,
            rewards: vec![],
            terminations: vec![],
            truncations: vec![],
            infos: vec![],
        };
        for mut reply in exchange(&mut self.pool.workers, requests)? {
            self.pool.read(&mut reply, |fields, batch| {
                let n = batch.envs.len();
                step.rewards.extend(column::<f64>(fields, "rewards", n)?);
                step.terminations.extend(column::<bool>(fields, "terminations", n)?);
                step.truncations.extend(column::<bool>(fields, "truncations", n)?);
                batch.resetting =
                    batch.envs.clone().any(|env| step.terminations[env] || step.truncations[env]);
                self.spaces.gather(fields, n, &mut step.obs, &mut step.infos)
            })?;
        }
        self.needs_reset = false;
        Ok(step)
    }

    /// Takes `steps` steps in one round trip, with actions that the workers get from an ONNX `model`.
    ///
    /// The model travels only if it differs from the one before. The longer of the two timeouts holds for each
    /// step. If a worker lacks the feature `rollout`, the error is `Refused` and no env has stepped. After any
    /// other error but [`Invalid`](crate::ErrorKind::Invalid), call [`Self::reset`].
    pub fn rollout(&mut self, model: &[u8], steps: usize) -> Result<Rollout> {
        if !(1..=MAX_ROLLOUT_STEPS).contains(&steps) {
            return Err(Error::invalid(format!("steps must be from 1 to {MAX_ROLLOUT_STEPS}, got {steps}")));
        }
        let unable = |worker: &&Worker| !worker.batches.is_empty() && !worker.has("rollout");
        if let Some(worker) = self.pool.workers.iter().find(unable) {
            let message = "it lacks the feature `rollout`: start it with `zmqvec serve --allow-policies`, \
                           or run the policy here and call step";
            return Err(worker.locate(None, Error::refused("unsupported", message)));
        }
        self.pool.ready("rollout", self.needs_reset)?;
        if self.model != model {
            self.model = model.to_vec();
            self.pool.batches_mut().for_each(|batch| batch.has_model = false);
        }
        let mut requests = self.pool.requests("rollout", |worker, batch| {
            // Any step may be a reset, and may begin just before word of progress is due.
            let timeout = worker.timeouts.request.max(worker.timeouts.reset);
            let progress = (timeout / 8).min(MAX_PROGRESS);
            let mut fields =
                Value::map([("steps", steps.into()), ("progress", progress.as_secs_f64().into())]);
            if !batch.has_model {
                fields.set("model", Value::Bytes(model.to_vec()));
            }
            (fields, timeout.saturating_add(progress))
        })?;
        requests.iter_mut().for_each(|(_, request)| request.renewals = steps);
        self.needs_reset = true;
        let (mut rollout, num_envs) = (Rollout::empty(), self.num_envs);
        for mut reply in exchange(&mut self.pool.workers, requests)? {
            self.pool.read(&mut reply, |fields, batch| {
                let part = Part { steps, envs: batch.envs.clone(), num_envs };
                rollout.add(fields, &part, &self.spaces.observation, &self.spaces.action)?;
                let mut last = part.envs.map(|env| (steps - 1) * num_envs + env);
                batch.resetting = last.any(|at| rollout.terminations[at] || rollout.truncations[at]);
                batch.has_model = true;
                Ok(())
            })?;
        }
        self.needs_reset = false;
        Ok(rollout)
    }

    /// Each env's picture: a uint8 array `[height, width, 3]` with the kwarg `render_mode` `"rgb_array"`, and
    /// nil without a render mode.
    pub fn render(&mut self) -> Result<Vec<Value>> {
        self.pool.ready("render", self.needs_reset)?;
        let requests = self.pool.requests("render", |worker, _| (Value::map([]), worker.timeouts.request))?;
        let mut frames = Vec::new();
        for mut reply in exchange(&mut self.pool.workers, requests)? {
            self.pool.read(&mut reply, |fields, batch| {
                frames.extend_from_slice(fields.field("frames", |frames| frames.list_of(batch.envs.len()))?);
                Ok(())
            })?;
        }
        Ok(frames)
    }

    /// Closes every env, waiting at most 5 s. Unlike dropping, this tells if a worker did not confirm it.
    pub fn close(mut self) -> Result<()> {
        self.pool.close()
    }

    /// Replaces the batches that failed, on the workers that they were on.
    fn repair(&mut self) -> Result<()> {
        _ = settle(&mut self.pool.workers); // These belong to a call that has already failed.
        if self.pool.batches().all(|batch| batch.usable) {
            return Ok(());
        }
        self.needs_reset = true;
        // The worker may have restarted, with other features and limits.
        let hellos =
            hello(&mut self.pool.workers, |worker| worker.batches.iter().any(|batch| !batch.usable))?;
        _ = self.pool.close_batches(|batch| !batch.usable); // If room is not freed, `open` says so.
        for batch in self.pool.batches_mut() {
            if !batch.usable {
                *batch = Batch::new(batch.envs.clone())?;
            }
        }
        let fresh: Vec<_> = self.pool.batches().map(|batch| !batch.usable).collect();
        let checked = self.pool.open_batches(&hellos).and_then(|mut replies| {
            replies
                .iter_mut()
                .try_for_each(|reply| self.pool.read(reply, |fields, _| self.spaces.check(fields)))
        });
        if checked.is_err() {
            // Some may be open, but with spaces that nobody has checked.
            self.pool.workers.iter_mut().for_each(Worker::abandon);
            self.pool.batches_mut().zip(fresh).for_each(|(batch, fresh)| batch.usable &= !fresh);
        }
        checked
    }
}

impl fmt::Debug for VectorEnv {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let workers: Vec<_> = self.pool.workers.iter().map(|worker| &worker.dialer.address).collect();
        f.debug_struct("VectorEnv").field("num_envs", &self.num_envs).field("workers", &workers).finish()
    }
}

impl Spaces {
    fn read(open: &Value) -> Result<Self> {
        Ok(Self {
            observation: open.field("observation_space", Space::from_value)?,
            action: open.field("action_space", Space::from_value)?,
        })
    }

    /// Checks that the envs of an `open` reply have these spaces.
    fn check(&self, open: &Value) -> Result<()> {
        let Self { observation, action } = Self::read(open)?;
        let each = open.optional("observation_spaces", |spaces| spaces.each(Space::from_value))?;
        if !each.iter().flatten().chain([&observation]).all(|space| space.agrees(&self.observation)) {
            return Err(Error::invalid("the observation space differs from that of env 0"));
        }
        if !action.agrees(&self.action) {
            return Err(Error::invalid("the action space differs from that of env 0"));
        }
        Ok(())
    }

    /// Adds the `n` observations and infos of a reply to those before them.
    fn gather(&self, reply: &mut Value, n: usize, obs: &mut Value, infos: &mut Vec<Value>) -> Result<()> {
        let columns = self.observation.columns(reply.take("obs"), n).map_err(|error| error.within("obs"))?;
        self.observation.append(obs, columns);
        infos.extend(infos::per_row(reply.take("infos"), n).map_err(|error| error.within("infos"))?);
        Ok(())
    }
}

impl Pool {
    fn batches(&self) -> impl Iterator<Item = &Batch> {
        self.workers.iter().flat_map(|worker| &worker.batches)
    }

    fn batches_mut(&mut self) -> impl Iterator<Item = &mut Batch> {
        self.workers.iter_mut().flat_map(|worker| &mut worker.batches)
    }

    fn ready(&mut self, op: &str, needs_reset: bool) -> Result<()> {
        if !needs_reset {
            _ = settle(&mut self.workers); // These belong to a render that has already failed.
            if self.batches().all(|batch| batch.usable) {
                return Ok(());
            }
        }
        Err(Error::invalid(format!("call reset before {op}, at the start and after a failure")))
    }

    /// One request for each batch, from its fields and timeout.
    fn requests(
        &self,
        op: &'static str,
        make: impl Fn(&Worker, &Batch) -> (Value, Duration),
    ) -> Result<Vec<(usize, Request)>> {
        self.requests_to(|_| true, op, make)
    }

    fn requests_to(
        &self,
        chosen: impl Fn(&Batch) -> bool,
        op: &'static str,
        make: impl Fn(&Worker, &Batch) -> (Value, Duration),
    ) -> Result<Vec<(usize, Request)>> {
        let mut requests = Vec::new();
        for (w, worker) in self.workers.iter().enumerate() {
            for (b, batch) in worker.batches.iter().enumerate().filter(|(_, batch)| chosen(batch)) {
                let (fields, timeout) = make(worker, batch);
                requests.push((w, worker.request(op, Some(b), fields, timeout)?));
            }
        }
        Ok(requests)
    }

    /// Reads a batch's reply. If that fails, the error names the batch, which is then replaced.
    fn read<T>(
        &mut self,
        reply: &mut Reply,
        read: impl FnOnce(&mut Value, &mut Batch) -> Result<T>,
    ) -> Result<T> {
        let worker = &mut self.workers[reply.worker];
        let batch = &mut worker.batches[reply.batch.expect("the request named a batch")];
        let result = read(&mut reply.fields, batch);
        batch.usable &= result.is_ok();
        result.map_err(|error| worker.locate(reply.batch, error))
    }

    /// Opens the batches that are not open. `hellos` are the replies of the workers that have such batches.
    fn open_batches(&mut self, hellos: &[Reply]) -> Result<Vec<Reply>> {
        for hello in hellos {
            let worker = &mut self.workers[hello.worker];
            worker.keep_leases(&hello.fields).map_err(|error| worker.locate(None, error))?;
        }
        let open = |worker: &Worker, batch: &Batch| {
            let mut fields = self.open.clone();
            fields.set("num_envs", batch.envs.len());
            fields.set("first_env", batch.envs.start);
            if worker.has("frames") {
                fields.set("frames", true);
                fields.set("max_message_bytes", worker.limits.bytes);
                if worker.has("lz4") {
                    fields.set("compression", "auto");
                }
            }
            (fields, worker.timeouts.open)
        };
        let requests = self.requests_to(|batch| !batch.opened, "open", open)?;
        exchange(&mut self.workers, requests)
    }

    fn close_batches(&mut self, chosen: impl Fn(&Batch) -> bool) -> Result<()> {
        let close = |worker: &Worker, batch: &Batch| {
            let timeout =
                if batch.usable { CLOSE_TIMEOUT } else { CLOSE_TIMEOUT.min(worker.timeouts.request) };
            (Value::map([("force", (!batch.usable).into())]), timeout)
        };
        for (worker, request) in self.requests_to(|batch| batch.opened && chosen(batch), "close", close)? {
            self.workers[worker].send(request);
        }
        settle(&mut self.workers)
    }

    fn close(&mut self) -> Result<()> {
        for worker in &mut self.workers {
            worker.keeper = None;
            worker.abandon();
        }
        self.close_batches(|_| true)
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        _ = self.close();
    }
}

/// Greets the chosen workers, and notes their features and limits.
pub(crate) fn hello(workers: &mut [Worker], chosen: impl Fn(&Worker) -> bool) -> Result<Vec<Reply>> {
    let mut requests = Vec::new();
    for (index, worker) in workers.iter().enumerate().filter(|(_, worker)| chosen(worker)) {
        requests.push((index, worker.request("hello", None, Value::map([]), worker.timeouts.connect)?));
    }
    let replies = exchange(workers, requests)?;
    for reply in &replies {
        let worker = &mut workers[reply.worker];
        worker.greet(&reply.fields).map_err(|error| worker.locate(None, error.within("hello")))?;
    }
    Ok(replies)
}

/// `seed + offset` for each offset.
pub(crate) fn count_from(seed: Option<u64>, offsets: Range<usize>) -> Result<Vec<Option<u64>>> {
    let add = |seed: u64, offset: usize| {
        let sum = seed.checked_add(offset as u64);
        sum.ok_or_else(|| Error::invalid(format!("the seed {seed} + {offset} does not fit in 64 bits")))
    };
    offsets.map(|offset| seed.map(|seed| add(seed, offset)).transpose()).collect()
}

fn column<T: Element>(reply: &Value, key: &str, n: usize) -> Result<Vec<T>> {
    reply.field(key, |column| {
        column.array()?.expect(T::DTYPE, &[n])?;
        column.array()?.to_vec()
    })
}
