//! Rollouts against workers that behave, and workers that do not.

use std::time::{Duration, Instant};

use super::client::{builder, started};
use super::fake::{Fake, error, ints, op, send};
use crate::{Array, ErrorKind, Value};

const TIMEOUT: Duration = Duration::from_millis(600);

/// A worker with the feature, whose replies to `rollout` pass through `change`.
fn worker(mut change: impl FnMut(&mut Value) + Send + 'static) -> Fake {
    Fake::new(move |mut reply| {
        match op(&reply) {
            "hello" => reply.set("features", vec!["rollout".into()]),
            "rollout" => change(&mut reply),
            _ => {}
        }
        send(&reply)
    })
}

fn table(shape: &[usize], items: &[i64]) -> Value {
    Array::new(shape, items).unwrap().into()
}

fn models(fake: &Fake) -> Vec<Option<Value>> {
    fake.requests("rollout", 0).iter().map(|request| request.get("model").cloned()).collect()
}

#[test]
fn batches_are_joined_along_the_axis_of_envs() {
    let (a, b) = (worker(|_| {}), worker(|_| {}));
    let mut envs = started(builder(&[&a, &b]).num_envs(5).processes(2));
    let rollout = envs.rollout(&[10], 2).unwrap();
    let obs = [0, 1, 2, 3, 4, 10, 11, 12, 13, 14, 20, 21, 22, 23, 24];
    assert_eq!((rollout.obs, rollout.actions), (table(&[3, 5], &obs), table(&[2, 5], &[10; 10])));
    assert_eq!(rollout.rewards, obs[5..].iter().map(|&each| each as f64).collect::<Vec<_>>());
    assert_eq!(rollout.outputs, Value::map([("seen", table(&[2, 5, 1], &obs[..10]))]));
    assert_eq!(rollout.next_state, Value::map([("h", ints(&obs[10..]))]));
    assert_eq!((rollout.lengths, rollout.valid), (obs[..5].to_vec(), vec![true; 10]));
    assert_eq!(rollout.infos, vec![vec![Value::map([]); 5]; 2]);
    assert_eq!(envs.step(ints(&[1; 5])).unwrap().obs, ints(&[21, 22, 23, 24, 25]));
    let first_envs = b.requests("open", 0).into_iter().map(|mut open| open.take("first_env"));
    assert_eq!(first_envs.collect::<Vec<_>>(), [3.into(), 4.into()]);
}

#[test]
fn the_model_is_sent_only_to_a_batch_that_lacks_it() {
    let mut count = 0;
    let (steady, failing) = (
        worker(|_| {}),
        worker(move |reply| {
            count += 1;
            if count == 5 {
                reply.set("error", error("runner_died"));
            }
        }),
    );
    let mut envs = started(builder(&[&steady, &failing]));
    for model in [1, 1, 2, 2] {
        assert_eq!(envs.rollout(&[model], 1).unwrap().actions, table(&[1, 4], &[model.into(); 4]));
    }
    assert_eq!(envs.rollout(&[2], 1).unwrap_err().kind, ErrorKind::WorkerLost);
    assert_eq!(envs.rollout(&[2], 1).unwrap_err().kind, ErrorKind::Invalid);
    envs.reset(Some(0)).unwrap();
    assert_eq!(envs.rollout(&[2], 1).unwrap().actions, table(&[1, 4], &[2; 4]));
    let sent = |models: [u8; 6]| models.map(|model| (model > 0).then(|| Value::Bytes(vec![model])));
    assert_eq!(models(&steady), sent([1, 0, 2, 0, 0, 0]));
    assert_eq!(models(&failing), sent([1, 0, 2, 0, 0, 2]));
}

#[test]
fn a_refused_model_is_sent_again() {
    let mut refusal = Some(error("not_allowed"));
    let fake = worker(move |reply| reply.set("error", refusal.take().unwrap_or(Value::Nil)));
    let mut envs = started(builder(&[&fake]));
    assert_eq!(envs.rollout(&[1], 1).unwrap_err().kind, ErrorKind::Refused { code: "not_allowed".into() });
    envs.reset(Some(0)).unwrap();
    envs.rollout(&[1], 1).unwrap();
    assert_eq!(models(&fake), vec![Some(Value::Bytes(vec![1])); 2]);
}

#[test]
fn a_worker_without_the_feature_is_named_before_any_env_steps() {
    let (able, unable) = (worker(|_| {}), Fake::plain());
    let mut envs = started(builder(&[&able, &unable]));
    let error = envs.rollout(&[1], 1).unwrap_err();
    assert_eq!(error.kind, ErrorKind::Refused { code: "unsupported".into() });
    assert_eq!(error.worker.as_ref(), Some(&unable.address));
    assert!(error.message.contains("--allow-policies"), "{error}");
    assert_eq!(envs.step(ints(&[1; 4])).unwrap().obs, ints(&[1, 2, 3, 4]));
    started(builder(&[&able, &unable]).num_envs(1)).rollout(&[1], 1).unwrap();
}

#[test]
fn a_callers_mistake_sends_no_rollout() {
    let fake = worker(|_| {});
    let mut envs = started(builder(&[&fake]));
    for (model, steps) in [(&[1][..], 0), (&[1], (1 << 20) + 1), (&[1; 5000], 1)] {
        assert_eq!(envs.rollout(model, steps).unwrap_err().kind, ErrorKind::Invalid);
    }
    assert_eq!(envs.rollout(&[1], 1).unwrap().obs, table(&[2, 2], &[0, 1, 1, 2]));
}

#[test]
fn a_malformed_rollout_is_a_protocol_error_that_names_the_worker() {
    let narrow: Value = Array::new(&[1, 2], &[1i32, 1]).unwrap().into();
    for (field, value) in [
        ("obs", table(&[1, 2], &[0, 0])),
        ("actions", narrow.clone()),
        ("rewards", narrow.clone()),
        ("valid", Value::Nil),
        ("outputs", Value::map([])),
        ("outputs", Value::map([("other", table(&[1, 2, 1], &[0, 0]))])),
        ("outputs", Value::map([("seen", table(&[1, 2, 2], &[0; 4]))])),
        ("state", Value::map([("h", table(&[], &[0]))])),
        ("infos", Value::List(vec![])),
        ("infos", vec![Value::List(vec![])].into()),
    ] {
        let (good, bad) = (worker(|_| {}), worker(move |reply| reply.set(field, value.clone())));
        let error = started(builder(&[&good, &bad])).rollout(&[1], 1).unwrap_err();
        assert_eq!((&error.kind, &error.env_ids), (&ErrorKind::Protocol, &vec![2, 3]), "{error}");
        assert!(error.message.starts_with(field), "{error}");
    }
}

/// The fake takes as many tenths of a second as a model's second byte says, with `progress` after each.
#[test]
fn progress_renews_the_timeout_at_most_once_for_each_step() {
    let fake = worker(|_| {});
    let mut envs = started(builder(&[&fake]).timeout(TIMEOUT));
    let start = Instant::now();
    envs.rollout(&[1, 12], 12).unwrap();
    assert!(start.elapsed() >= 2 * TIMEOUT);
    let error = envs.rollout(&[1, 15], 2).unwrap_err();
    assert_eq!(error.kind, ErrorKind::Timeout);
    assert!(error.message.contains("a step of the rollout"), "{error}");
}
