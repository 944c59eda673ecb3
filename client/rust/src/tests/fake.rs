//! A worker in a thread, whose replies a test can change. Its envs observe their seed plus their actions so far.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use crate::wire::{Limits, decode, encode};
use crate::{Array, Value};

pub struct Fake {
    pub address: String,
    requests: Arc<(Mutex<Vec<Value>>, Condvar)>,
    stop: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

pub fn op(message: &Value) -> &str {
    message.field("op", Value::text).unwrap()
}

pub fn send(reply: &Value) -> Option<Vec<u8>> {
    Some(encode(reply, Limits::MAX).unwrap())
}

pub fn ints(items: &[i64]) -> Value {
    Array::new(&[items.len()], items).unwrap().into()
}

impl Fake {
    pub fn plain() -> Self {
        Self::new(|reply| send(&reply))
    }

    /// A worker that changes one field of every reply to `name`.
    pub fn with(name: &'static str, field: &'static str, value: Value) -> Self {
        Self::new(move |mut reply| {
            if op(&reply) == name {
                reply.set(field, value.clone());
            }
            send(&reply)
        })
    }

    /// `answer` turns each correct reply into the bytes to send, if any.
    pub fn new(answer: impl FnMut(Value) -> Option<Vec<u8>> + Send + 'static) -> Self {
        Self::at("tcp://127.0.0.1:0", answer)
    }

    pub fn at(address: &str, mut answer: impl FnMut(Value) -> Option<Vec<u8>> + Send + 'static) -> Self {
        let socket = zmq::Context::new().socket(zmq::ROUTER).unwrap();
        socket.set_linger(0).unwrap();
        socket.set_rcvtimeo(10).unwrap();
        socket.bind(address).unwrap();
        let address = socket.get_last_endpoint().unwrap().unwrap();
        let mut fake = Self { address, requests: Arc::default(), stop: Arc::default(), thread: None };
        let (requests, stop) = (fake.requests.clone(), fake.stop.clone());
        fake.thread = Some(thread::spawn(move || {
            let mut batches = HashMap::new();
            while !stop.load(Ordering::Relaxed) {
                let Ok(frames) = socket.recv_multipart(0) else { continue };
                let request = decode(&frames[1], vec![], Limits::MAX).unwrap();
                let reply = handle(&request, &mut batches);
                if let Some(Value::Bytes(model)) = request.get("model") {
                    let batch = request.get("batch").unwrap().clone();
                    let progress = Value::map([("v", 1.into()), ("op", "progress".into()), ("batch", batch)]);
                    for _ in 0..model.get(1).copied().unwrap_or(0) {
                        thread::sleep(Duration::from_millis(100));
                        socket.send_multipart([&frames[0], &send(&progress).unwrap()], 0).unwrap();
                    }
                }
                requests.0.lock().unwrap().push(request);
                requests.1.notify_all();
                if let Some(bytes) = answer(reply) {
                    socket.send_multipart([&frames[0], &bytes], 0).unwrap();
                }
            }
        }));
        fake
    }

    /// All requests of one kind so far, once there are `at_least` of them.
    pub fn requests(&self, name: &str, at_least: usize) -> Vec<Value> {
        let named =
            |all: &[Value]| all.iter().filter(|request| op(request) == name).cloned().collect::<Vec<_>>();
        let (all, patience) = (self.requests.0.lock().unwrap(), Duration::from_secs(20));
        let (all, wait) =
            self.requests.1.wait_timeout_while(all, patience, |all| named(all).len() < at_least).unwrap();
        assert!(!wait.timed_out(), "fewer than {at_least} {name} requests came");
        named(&all)
    }
}

impl Drop for Fake {
    fn drop(&mut self) {
        self.stop.store(true, Ordering::Relaxed);
        self.thread.take().unwrap().join().unwrap();
    }
}

pub fn error(code: &str) -> Value {
    Value::map([("code", code.into()), ("message", "on purpose \x1b[2J".into())])
}

#[derive(Default)]
struct Batch {
    envs: Vec<i64>,
    last: Option<Value>,
    /// The first byte of its model, which is each action of a rollout.
    action: i64,
}

fn handle(request: &Value, batches: &mut HashMap<String, Batch>) -> Value {
    let mut reply = Value::map(
        ["v", "op", "id", "batch"].map(|key| (key, request.get(key).cloned().unwrap_or(Value::Nil))),
    );
    let name = format!("{:?}", request.get("batch"));
    match op(request) {
        "hello" => hello(&mut reply),
        "renew" => reply.set("unknown", vec![]),
        "close" => drop(batches.remove(&name)),
        op if op != "open" && !batches.contains_key(&name) => reply.set("error", error("unknown_batch")),
        _ => {
            let batch = batches.entry(name).or_default();
            let id = |message: &Value| message.field("id", Value::integer::<u64>).unwrap();
            match &batch.last {
                Some(last) if id(last) == id(request) => return last.clone(),
                Some(last) if id(last) + 1 != id(request) => reply.set("error", error("bad_id")),
                _ if op(request) == "rollout" => rollout(request, batch, &mut reply),
                _ => run(request, &mut batch.envs, &mut reply),
            }
            batch.last = Some(reply.clone());
        }
    }
    reply
}

fn hello(reply: &mut Value) {
    let env = Value::map([("name", "Sum".into()), ("num_envs", 2.into()), ("max_batch_envs", 3.into())]);
    let limits = [
        ("max_message_bytes", 4096),
        ("max_frames", 0),
        ("max_depth", 64),
        ("max_values", 1000),
        ("max_envs", 8),
        ("max_batches", 4),
    ];
    reply.set("features", vec![]);
    reply.set("cores", 1);
    reply.set("lease", 0.3);
    reply.set("envs", vec![env]);
    reply.set("limits", Value::map(limits.map(|(key, limit)| (key, limit.into()))));
}

fn run(request: &Value, envs: &mut Vec<i64>, reply: &mut Value) {
    let n = envs.len();
    match op(request) {
        "open" => {
            *envs = vec![0; request.field("num_envs", Value::integer).unwrap()];
            let space = Value::map([("type", "Discrete".into()), ("n", 10_000.into())]);
            reply.set("observation_space", space.clone());
            reply.set("action_space", space);
        }
        "reset" => {
            *envs = request.field("seeds", |seeds| seeds.each(|seed| seed.integer().or(Ok(-1)))).unwrap();
            reply.set("obs", ints(envs));
        }
        "step" => {
            let actions: Vec<i64> = request.field("actions", |actions| actions.array()?.to_vec()).unwrap();
            envs.iter_mut().zip(actions).for_each(|(env, action)| *env += action);
            reply.set("obs", ints(envs));
            reply.set("rewards", Array::new(&[n], &vec![1.0; n]).unwrap());
            reply.set("terminations", Array::new(&[n], &vec![false; n]).unwrap());
            reply.set("truncations", Array::new(&[n], &vec![false; n]).unwrap());
        }
        "render" => reply.set("frames", envs.iter().map(|&env| env.into()).collect::<Vec<_>>()),
        _ => reply.set("error", error("unknown_op")),
    }
}

/// Each reward is the observation after its step.
fn rollout(request: &Value, batch: &mut Batch, reply: &mut Value) {
    if let Some(Value::Bytes(model)) = request.get("model") {
        batch.action = model[0].into();
    }
    let (steps, n) = (request.field("steps", Value::positive).unwrap(), batch.envs.len());
    let mut obs = batch.envs.clone();
    for _ in 0..steps {
        batch.envs.iter_mut().for_each(|env| *env += batch.action);
        obs.extend(&batch.envs);
    }
    let rewards: Vec<_> = obs[n..].iter().map(|&each| each as f64).collect();
    reply.set("obs", Array::new(&[steps + 1, n], &obs).unwrap());
    reply.set("actions", Array::new(&[steps, n], &vec![batch.action; steps * n]).unwrap());
    reply.set("rewards", Array::new(&[steps, n], &rewards).unwrap());
    for (name, flag) in [("terminations", false), ("truncations", false), ("valid", true)] {
        reply.set(name, Array::new(&[steps, n], &vec![flag; steps * n]).unwrap());
    }
    reply.set(
        "outputs",
        Value::map([("seen", Array::new(&[steps, n, 1], &obs[..steps * n]).unwrap().into())]),
    );
    reply.set("state", Value::map([("h", ints(&obs[..n]))]));
    reply.set("next_state", Value::map([("h", ints(&batch.envs))]));
    reply.set("returns", Array::new(&[n], &vec![0.0; n]).unwrap());
    reply.set("lengths", ints(&obs[..n]));
}
