// The loop over a batch's envs, compiled. It must do exactly what its twin, `python_loop.py`, does. The last
// functions have their twins in `zmqvec/isolation/swapping.py` and `zmqvec/compiled.py`.
//
// It copies a value itself only when the value's bytes are just those of its row. Whatever is less usual,
// such as a strided array, a negative row or a list in place of a tuple, goes to the twin's function for that
// part, so the two cannot disagree on such a case or on the words of its error.
//
// Two rules make it safe against any env:
// - `write_row` alone writes what an env gave, and it checks the bounds of the memory as it does.
// - Any call may run an env's code, so an object is borrowed across a call only from a tuple that is held.
//
// A function that returns an `int` returns -1 with an exception set.

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

// The fields of the tuples in `zmqvec/envs/places.py`, of a job, and of what an env's `step` returns.
enum {
  PLACE_KEY,
  PLACE_KIND,
  PLACE_DTYPE,
  PLACE_SHAPE,
  PLACE_COLUMN,
  PLACE_MEMORY,
  PLACE_STRIDE,
  PLACE_SIZE,
  PLACE_FIELDS
};
enum {
  PLACES_OBS,
  PLACES_REWARDS,
  PLACES_SCHEMAS,
  PLACES_SCHEMA_NUMBERS,
  PLACES_ODD_INFOS,
  PLACES_FLAGS,
  PLACES_FIELDS
};
enum { JOB_ROW, JOB_ENV, JOB_ACTION, JOB_FIELDS };
enum { STEP_OBS, STEP_REWARD, STEP_TERMINATED, STEP_TRUNCATED, STEP_INFO, STEP_FIELDS };
enum { RESET_OBS, RESET_INFO, RESET_FIELDS };
enum { RUNNING, DONE };  // As in `autoreset.py`.

// These three are filled on import, and never freed.
static struct {
  PyObject *dtype, *type, *step, *reset, *reset_keywords, *step_idle, *write_obs, *write_reward, *write_info,
      *end_episode, *fail;
} names;
static struct { PyObject *ndarray, *float64, *float64_dtype, *int64_dtype, *bool_dtype; } numpy;
static struct {
  PyObject *plain_types, *reward_types, *store_value, *store_info, *unpack_job, *unpack_reset, *unpack_step;
} twin;

// How every `ndarray` begins. This is part of NumPy's binary interface, in versions 1 and 2 alike.
typedef struct {
  PyObject head;
  char* data;
  int ndim;
  Py_ssize_t *shape, *strides;
  PyObject *base, *dtype;
  int flags;
} Array;
enum { C_CONTIGUOUS = 1 };

// The arguments of `step_envs` that all jobs share.
typedef struct {
  PyObject *envs, *idle, *last_obs, *places, *hooks;
} Batch;

#define FIELD(tuple, index) PyTuple_GET_ITEM(tuple, index)
#define TYPE(object) ((PyObject*)Py_TYPE(object))

// Calls a method of the first of the arguments, and returns 0 or -1.
#define CALL_HOOK(name, ...) \
  call_hook(name, (PyObject*[]){__VA_ARGS__}, sizeof((PyObject*[]){__VA_ARGS__}) / sizeof(PyObject*))

static int call_hook(PyObject* name, PyObject* const* arguments, size_t count) {
  PyObject* result = PyObject_VectorcallMethod(name, arguments, count, NULL);
  if (result == NULL) return -1;
  Py_DECREF(result);
  return 0;
}

// Returns the truth of a new reference, which may be NULL for an error, and drops the reference.
static int take_truth(PyObject* object) {
  if (object == NULL) return -1;
  int truth = PyObject_IsTrue(object);
  Py_DECREF(object);
  return truth;
}

// Returns the value of an exact `int` that is not negative, and otherwise a negative number. Never raises.
static Py_ssize_t plain_index(PyObject* number) {
  if (!PyLong_CheckExact(number)) return -1;
  int overflow = 0;
  return PyLong_AsLongAndOverflow(number, &overflow);
}

static bool is_in_list(PyObject* items, Py_ssize_t index) {
  return PyList_CheckExact(items) && index >= 0 && index < PyList_GET_SIZE(items);
}

// `items[number]`, where `index` is `plain_index(number)`.
static PyObject* get_item(PyObject* items, PyObject* number, Py_ssize_t index) {
  return is_in_list(items, index) ? Py_NewRef(PyList_GET_ITEM(items, index))
                                  : PyObject_GetItem(items, number);
}

// `items[number] = value`, where `index` is `plain_index(number)`.
static int set_item(PyObject* items, PyObject* number, Py_ssize_t index, PyObject* value) {
  return is_in_list(items, index) ? PyList_SetItem(items, index, Py_NewRef(value))
                                  : PyObject_SetItem(items, number, value);
}

// Trades a new reference, which may be NULL for an error, for one to a tuple of its `size` items.
static PyObject* take_as_tuple(PyObject* items, Py_ssize_t size, PyObject* unpack) {
  if (items == NULL || (PyTuple_CheckExact(items) && PyTuple_GET_SIZE(items) == size)) return items;
  PyObject* tuple = PyObject_CallOneArg(unpack, items);
  Py_DECREF(items);
  return tuple;
}

static bool require_tuple(PyObject* object, Py_ssize_t least, const char* expected) {
  if (PyTuple_Check(object) && PyTuple_GET_SIZE(object) >= least) return true;
  PyErr_Format(PyExc_TypeError, "expected %s, got %s", expected, Py_TYPE(object)->tp_name);
  return false;
}

// The functions from here to `copy_value` never raise. False means that the case is left to the twin.

static bool give_up(void) {
  PyErr_Clear();
  return false;
}

static bool write_row(PyObject* place, Py_ssize_t row, const void* bytes, Py_ssize_t size) {
  Py_buffer memory;
  Py_ssize_t stride = plain_index(FIELD(place, PLACE_STRIDE));
  if (row < 0 || size <= 0 || stride < size) return false;
  if (PyObject_GetBuffer(FIELD(place, PLACE_MEMORY), &memory, PyBUF_WRITABLE) < 0) return give_up();
  bool fits = size <= memory.len && row <= (memory.len - size) / stride;
  // An env may return a view of the column, so the two can overlap.
  if (fits) memmove((char*)memory.buf + row * stride, bytes, (size_t)size);
  PyBuffer_Release(&memory);
  return fits;
}

static bool has_dtype(PyObject* place, PyObject* dtype) {
  if (FIELD(place, PLACE_DTYPE) == dtype) return true;
  int equal = PyObject_RichCompareBool(dtype, FIELD(place, PLACE_DTYPE), Py_EQ);
  return equal < 0 ? give_up() : equal;
}

static bool has_shape(PyObject* place, int ndim, const Py_ssize_t* sizes) {
  PyObject* shape = FIELD(place, PLACE_SHAPE);
  if (!PyTuple_CheckExact(shape) || PyTuple_GET_SIZE(shape) != ndim) return false;
  for (int axis = 0; axis < ndim; axis++) {
    if (plain_index(FIELD(shape, axis)) != sizes[axis]) return false;
  }
  return true;
}

static bool copy_number(PyObject* place, Py_ssize_t row, PyObject* dtype, const void* bytes,
                        Py_ssize_t size) {
  return has_shape(place, 0, NULL) && has_dtype(place, dtype) && write_row(place, row, bytes, size);
}

// Asking an array for its buffer would cost several times as much as copying a small one.
static bool copy_array(PyObject* place, Py_ssize_t row, const Array* array) {
  if (!has_dtype(place, array->dtype) || !(array->flags & C_CONTIGUOUS)) return false;
  return has_shape(place, array->ndim, array->shape) &&
         write_row(place, row, array->data, plain_index(FIELD(place, PLACE_SIZE)));
}

static bool copy_scalar(PyObject* place, Py_ssize_t row, PyObject* value) {
  PyObject* dtype = PyObject_GetAttr(value, names.dtype);
  if (dtype == NULL) return give_up();
  bool same_dtype = has_dtype(place, dtype);
  Py_DECREF(dtype);
  if (!same_dtype) return false;
  Py_buffer view;
  if (PyObject_GetBuffer(value, &view, PyBUF_STRIDES) < 0) return give_up();
  bool copied = view.ndim == 0 && write_row(place, row, view.buf, view.len);
  PyBuffer_Release(&view);
  return copied;
}

static bool copy_value(PyObject* place, Py_ssize_t row, PyObject* value) {
  PyObject* kind = TYPE(value);
  PyObject* column = FIELD(place, PLACE_COLUMN);
  if (PyList_CheckExact(column)) {
    return PyUnicode_CheckExact(value) && is_in_list(column, row) &&
           PyList_SetItem(column, row, Py_NewRef(value)) == 0;
  }
  if (kind == numpy.ndarray) return copy_array(place, row, (Array*)value);
  if (PyFloat_CheckExact(value) || kind == numpy.float64) {
    double number = PyFloat_AS_DOUBLE(value);
    return copy_number(place, row, numpy.float64_dtype, &number, sizeof number);
  }
  if (PyLong_CheckExact(value)) {
    int overflow = 0;
    int64_t number = PyLong_AsLongLongAndOverflow(value, &overflow);
    return !overflow && copy_number(place, row, numpy.int64_dtype, &number, sizeof number);
  }
  if (PyBool_Check(value)) {
    uint8_t flag = value == Py_True;
    return copy_number(place, row, numpy.bool_dtype, &flag, sizeof flag);
  }
  PyObject* scalar_type = PyObject_GetAttr(FIELD(place, PLACE_DTYPE), names.type);
  if (scalar_type == NULL) return give_up();
  bool is_scalar = kind == scalar_type;
  Py_DECREF(scalar_type);
  return is_scalar && has_shape(place, 0, NULL) && copy_scalar(place, row, value);
}

// Returns a new reference to the leaf of `obs` that `path` leads to.
static PyObject* find_leaf(PyObject* obs, PyObject* path) {
  PyObject* keys = PySequence_Tuple(path);
  if (keys == NULL) return NULL;
  PyObject* value = Py_NewRef(obs);
  for (Py_ssize_t depth = 0; value != NULL && depth < PyTuple_GET_SIZE(keys); depth++) {
    Py_SETREF(value, PyObject_GetItem(value, FIELD(keys, depth)));
  }
  Py_DECREF(keys);
  return value;
}

// In the functions that store, `index` is `plain_index(row)`.
static int store_obs(PyObject* places, PyObject* row, Py_ssize_t index, PyObject* obs) {
  if (!require_tuple(places, 0, "a tuple of Place")) return -1;
  for (Py_ssize_t leaf = 0; leaf < PyTuple_GET_SIZE(places); leaf++) {
    PyObject* place = FIELD(places, leaf);
    if (!require_tuple(place, PLACE_FIELDS, "a Place")) return -1;
    PyObject* value = find_leaf(obs, FIELD(place, PLACE_KEY));
    if (value == NULL) return -1;
    int stored = copy_value(place, index, value)
                     ? 1
                     : take_truth(PyObject_CallFunctionObjArgs(twin.store_value, place, row, value, NULL));
    Py_DECREF(value);
    if (stored <= 0) return stored;
  }
  return 1;
}

static int store_reward(PyObject* place, PyObject* row, Py_ssize_t index, PyObject* reward) {
  if (place == Py_None) return 0;
  if (!require_tuple(place, PLACE_FIELDS, "a Place")) return -1;
  int is_number = PyFloat_CheckExact(reward) ? 1 : PySet_Contains(twin.reward_types, TYPE(reward));
  if (is_number <= 0) return is_number;
  double number = PyFloat_AsDouble(reward);
  if (number == -1.0 && PyErr_Occurred()) {
    PyErr_Clear();  // NumPy raises it again below, in its own words.
  } else if (copy_number(place, index, numpy.float64_dtype, &number, sizeof number)) {
    return 1;
  }
  return PyObject_SetItem(FIELD(place, PLACE_COLUMN), row, reward) < 0 ? -1 : 1;
}

typedef enum { COPIED, OTHER_SCHEMA, UNUSUAL } Outcome;

static Outcome copy_entry(PyObject* place, Py_ssize_t row, PyObject* key, PyObject* value) {
  if (!PyTuple_Check(place) || PyTuple_GET_SIZE(place) < PLACE_FIELDS) return UNUSUAL;
  if (TYPE(value) != FIELD(place, PLACE_KIND)) return OTHER_SCHEMA;
  PyObject* expected = FIELD(place, PLACE_KEY);
  if (!PyUnicode_CheckExact(key) || !PyUnicode_CheckExact(expected)) return UNUSUAL;
  if (key != expected && PyUnicode_Compare(key, expected) != 0) return OTHER_SCHEMA;
  return copy_value(place, row, value) ? COPIED : UNUSUAL;
}

// Calls no method that an env can define, so after UNUSUAL the twin can start afresh and nobody can tell.
static Outcome copy_info(PyObject* schema, Py_ssize_t row, PyObject* info) {
  if (!PyTuple_Check(schema)) return UNUSUAL;
  if (PyTuple_GET_SIZE(schema) != PyDict_GET_SIZE(info)) return OTHER_SCHEMA;
  Py_ssize_t position = 0;
  for (Py_ssize_t entry = 0; entry < PyTuple_GET_SIZE(schema); entry++) {
    PyObject *key = NULL, *value = NULL;
    if (!PyDict_Next(info, &position, &key, &value)) return UNUSUAL;
    Py_INCREF(value);  // A garbage collection can run finalizers, which may empty the dict.
    Outcome outcome = copy_entry(FIELD(schema, entry), row, key, value);
    Py_DECREF(value);
    if (outcome != COPIED) return outcome;
  }
  return COPIED;
}

static int store_info(PyObject* places, PyObject* row, Py_ssize_t index, PyObject* info) {
  PyObject* schemas = FIELD(places, PLACES_SCHEMAS);
  if (!PyDict_CheckExact(info) || schemas == Py_None) return 0;
  if (!require_tuple(schemas, 0, "a tuple of schemas")) return -1;
  for (Py_ssize_t schema = 0; schema < PyTuple_GET_SIZE(schemas); schema++) {
    Outcome outcome = copy_info(FIELD(schemas, schema), index, info);
    if (outcome == UNUSUAL) {
      return take_truth(PyObject_CallFunctionObjArgs(twin.store_info, places, row, info, NULL));
    }
    if (outcome == COPIED) {
      PyObject* number = PyLong_FromSsize_t(schema + 1);
      if (number == NULL) return -1;
      int status = PyObject_SetItem(FIELD(places, PLACES_SCHEMA_NUMBERS), row, number);
      Py_DECREF(number);
      return status < 0 ? -1 : 1;
    }
  }
  PyObject* value = NULL;
  for (Py_ssize_t position = 0; PyDict_Next(info, &position, NULL, &value);) {
    int is_plain = PySet_Contains(twin.plain_types, TYPE(value));
    if (is_plain <= 0) return is_plain;
  }
  PyObject* copy = PyDict_Copy(info);
  int status = copy == NULL ? -1 : PyObject_SetItem(FIELD(places, PLACES_ODD_INFOS), row, copy);
  Py_XDECREF(copy);
  return status < 0 ? -1 : 1;
}

static int keep_obs(const Batch* batch, PyObject* row, PyObject* obs) {
  int stored = store_obs(FIELD(batch->places, PLACES_OBS), row, plain_index(row), obs);
  return stored ? stored : CALL_HOOK(names.write_obs, batch->hooks, row, obs);
}

static int keep_info(const Batch* batch, PyObject* row, PyObject* info) {
  int has_info = FIELD(batch->places, PLACES_SCHEMAS) == Py_None ? 0 : PyObject_IsTrue(info);
  if (has_info <= 0) return has_info;
  int stored = store_info(batch->places, row, plain_index(row), info);
  return stored ? stored : CALL_HOOK(names.write_info, batch->hooks, row, info);
}

static int set_state(const Batch* batch, PyObject* env, long state) {
  PyObject* number = PyLong_FromLong(state);
  int status = number == NULL ? -1 : set_item(batch->idle, env, plain_index(env), number);
  Py_XDECREF(number);
  return status;
}

// Stores the tuple that an env's `step` returned, and calls a hook for each part that is not stored.
static int store_step(const Batch* batch, PyObject* row, PyObject* env, PyObject* step) {
  PyObject *hooks = batch->hooks, *flags = FIELD(batch->places, PLACES_FLAGS);
  PyObject *reward = FIELD(step, STEP_REWARD), *info = FIELD(step, STEP_INFO);
  PyObject *terminated = FIELD(step, STEP_TERMINATED), *truncated = FIELD(step, STEP_TRUNCATED);

  if (keep_obs(batch, row, FIELD(step, STEP_OBS)) < 0) return -1;
  int stored = store_reward(FIELD(batch->places, PLACES_REWARDS), row, plain_index(row), reward);
  if (stored < 0 || (!stored && CALL_HOOK(names.write_reward, hooks, row, reward) < 0)) return -1;

  int ended = PyObject_IsTrue(terminated);
  if (ended == 0) ended = PyObject_IsTrue(truncated);
  if (ended < 0) {  // Such as an array of several, which the hook names in its error.
    if (!PyErr_ExceptionMatches(PyExc_Exception)) return -1;
    PyErr_Clear();
  }
  if (ended && (flags == Py_None || !PyBool_Check(terminated) || !PyBool_Check(truncated))) {
    return CALL_HOOK(names.end_episode, hooks, row, env, terminated, truncated, info);
  }
  if (ended &&
      (!require_tuple(flags, 2, "two columns") || PyObject_SetItem(FIELD(flags, 0), row, terminated) < 0 ||
       PyObject_SetItem(FIELD(flags, 1), row, truncated) < 0 || set_state(batch, env, DONE) < 0)) {
    return -1;
  }
  return keep_info(batch, row, info);
}

static int reset_env(const Batch* batch, PyObject* row, PyObject* env) {
  PyObject* arguments[] = {get_item(batch->envs, env, plain_index(env)), Py_None, Py_None};
  if (arguments[0] == NULL) return -1;
  PyObject* reset = PyObject_VectorcallMethod(names.reset, arguments, 1, names.reset_keywords);
  Py_DECREF(arguments[0]);
  reset = take_as_tuple(reset, RESET_FIELDS, twin.unpack_reset);
  if (reset == NULL) return -1;
  bool failed = set_item(batch->last_obs, env, plain_index(env), FIELD(reset, RESET_OBS)) < 0 ||
                set_state(batch, env, RUNNING) < 0 || keep_obs(batch, row, FIELD(reset, RESET_OBS)) < 0 ||
                keep_info(batch, row, FIELD(reset, RESET_INFO)) < 0;
  Py_DECREF(reset);
  return failed ? -1 : 0;
}

static int step_env(const Batch* batch, PyObject* job) {
  PyObject *row = FIELD(job, JOB_ROW), *env = FIELD(job, JOB_ENV);
  Py_ssize_t index = plain_index(env);

  PyObject* state = get_item(batch->idle, env, index);
  bool resets = state != NULL && plain_index(state) == DONE && FIELD(batch->places, PLACES_FLAGS) != Py_None;
  int idle = take_truth(state);
  if (idle < 0) return -1;
  if (idle) return resets ? reset_env(batch, row, env) : CALL_HOOK(names.step_idle, batch->hooks, row, env);

  PyObject* arguments[] = {get_item(batch->envs, env, index), FIELD(job, JOB_ACTION)};
  if (arguments[0] == NULL) return -1;
  PyObject* step = PyObject_VectorcallMethod(names.step, arguments, 2, NULL);
  Py_DECREF(arguments[0]);
  step = take_as_tuple(step, STEP_FIELDS, twin.unpack_step);
  if (step == NULL) return -1;
  int status = set_item(batch->last_obs, env, index, FIELD(step, STEP_OBS));
  if (status == 0) status = store_step(batch, row, env, step);
  Py_DECREF(step);
  return status;
}

// `except Exception as error: hooks.fail(env, error)`.
static int report_failure(PyObject* hooks, PyObject* env) {
  if (!PyErr_ExceptionMatches(PyExc_Exception)) return -1;
  // C has no frame, so the caller's stands in for the twin's, and no error is left without a traceback.
  PyFrameObject* caller = PyEval_GetFrame();
  if (caller != NULL) PyTraceBack_Here(caller);
  PyObject *type = NULL, *error = NULL, *traceback = NULL;
  PyErr_Fetch(&type, &error, &traceback);
  PyErr_NormalizeException(&type, &error, &traceback);
  if (traceback != NULL) PyException_SetTraceback(error, traceback);

  // As in an `except` block, `sys.exc_info()` gives the error, and it is the context of what the hook raises.
  PyObject *outer_type = NULL, *outer_error = NULL, *outer_traceback = NULL;
  PyErr_GetExcInfo(&outer_type, &outer_error, &outer_traceback);
  PyErr_SetExcInfo(type, Py_NewRef(error), traceback);
  int status = CALL_HOOK(names.fail, hooks, env, error);
  PyErr_SetExcInfo(outer_type, outer_error, outer_traceback);
  Py_DECREF(error);
  return status;
}

static PyObject* module_step_envs(PyObject* Py_UNUSED(module), PyObject* args, PyObject* kwargs) {
  static char* keywords[] = {"envs", "idle", "last_obs", "places", "hooks", "jobs", NULL};
  Batch batch;
  PyObject* jobs = NULL;
  if (!PyArg_ParseTupleAndKeywords(args, kwargs, "OOOOOO:step_envs", keywords, &batch.envs, &batch.idle,
                                   &batch.last_obs, &batch.places, &batch.hooks, &jobs) ||
      !require_tuple(batch.places, PLACES_FIELDS, "Places")) {
    return NULL;
  }
  PyObject* iterator = PyObject_GetIter(jobs);
  if (iterator == NULL) return NULL;
  for (int status = 0; status >= 0;) {
    PyObject* job = take_as_tuple(PyIter_Next(iterator), JOB_FIELDS, twin.unpack_job);
    if (job == NULL) break;
    if (step_env(&batch, job) < 0) status = report_failure(batch.hooks, FIELD(job, JOB_ENV));
    Py_DECREF(job);
  }
  Py_DECREF(iterator);
  return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static PyObject* module_store_obs(PyObject* Py_UNUSED(module), PyObject* args, PyObject* kwargs) {
  static char* keywords[] = {"places", "row", "obs", NULL};
  PyObject *places = NULL, *row = NULL, *obs = NULL;
  if (!PyArg_ParseTupleAndKeywords(args, kwargs, "OOO:store_obs", keywords, &places, &row, &obs)) return NULL;
  int stored = store_obs(places, row, plain_index(row), obs);
  return stored < 0 ? NULL : PyBool_FromLong(stored);
}

static PyObject* module_store_info(PyObject* Py_UNUSED(module), PyObject* args, PyObject* kwargs) {
  static char* keywords[] = {"places", "row", "info", NULL};
  PyObject *places = NULL, *row = NULL, *info = NULL;
  if (!PyArg_ParseTupleAndKeywords(args, kwargs, "OOO:store_info", keywords, &places, &row, &info) ||
      !require_tuple(places, PLACES_FIELDS, "Places")) {
    return NULL;
  }
  int stored = store_info(places, row, plain_index(row), info);
  return stored < 0 ? NULL : PyBool_FromLong(stored);
}

// Adds a reward to an env's return, which moves to `ended` if its episode has.
static int add_reward(PyObject* returns, PyObject* env, double reward, PyObject* ended) {
  PyObject* before = get_item(returns, env, plain_index(env));
  if (before == NULL) return -1;
  double sum = PyFloat_AsDouble(before);
  Py_DECREF(before);
  if (sum == -1.0 && PyErr_Occurred()) return -1;
  PyObject* after = PyFloat_FromDouble(sum + reward);
  if (after != NULL && ended != NULL) {
    Py_SETREF(after, PyDict_SetItem(ended, env, after) < 0 ? NULL : PyFloat_FromDouble(0));
  }
  int status = after == NULL ? -1 : set_item(returns, env, plain_index(env), after);
  Py_XDECREF(after);
  return status;
}

enum { REWARDS, TERMINATIONS, TRUNCATIONS, OUTCOMES };

static const char* item_of(const Py_buffer* column, Py_ssize_t row) {
  return (const char*)column->buf + row * column->strides[0];
}

static PyObject* add_rewards(PyObject* returns, PyObject* envs, const Py_buffer* columns) {
  for (int at = 0; at < OUTCOMES; at++) {
    if (columns[at].ndim != 1 || columns[at].shape[0] != PyTuple_GET_SIZE(envs) ||
        columns[at].itemsize != (at == REWARDS ? (Py_ssize_t)sizeof(double) : 1)) {
      return PyErr_Format(PyExc_ValueError, "expected a reward and two flags for each env");
    }
  }
  PyObject* ended = PyDict_New();
  for (Py_ssize_t row = 0; ended != NULL && row < PyTuple_GET_SIZE(envs); row++) {
    double reward = 0;
    memcpy(&reward, item_of(&columns[REWARDS], row), sizeof reward);  // It need not be aligned.
    bool ends = *item_of(&columns[TERMINATIONS], row) || *item_of(&columns[TRUNCATIONS], row);
    if (add_reward(returns, FIELD(envs, row), reward, ends ? ended : NULL) < 0) Py_CLEAR(ended);
  }
  return ended;
}

static PyObject* module_add_rewards(PyObject* Py_UNUSED(module), PyObject* const* args, Py_ssize_t count) {
  if (count != 2 + OUTCOMES) return PyErr_Format(PyExc_TypeError, "expected returns, envs and three columns");
  PyObject *envs = PySequence_Tuple(args[1]), *ended = NULL;
  Py_buffer columns[OUTCOMES];
  int held = 0;
  while (envs != NULL && held < OUTCOMES &&
         PyObject_GetBuffer(args[2 + held], &columns[held], PyBUF_STRIDES) == 0)
    held++;
  if (held == OUTCOMES) ended = add_rewards(args[0], envs, columns);
  while (held > 0) PyBuffer_Release(&columns[--held]);
  Py_XDECREF(envs);
  return ended;
}

enum { MARKS_HOLDERS, MARKS_HELD, MARKS_MAPPINGS, MARKS_KEYS, MARKS_BUFFERS, MARKS_CONTENTS, MARKS_NOTES };

// A place in a list of the objects that are expected.
typedef struct {
  PyObject* items;
  Py_ssize_t at;
} Cursor;

// Returns 0 and moves on if `object` is the one expected. That is how a `visitproc` goes on.
static int differs(PyObject* object, void* argument) {
  Cursor* cursor = argument;
  return cursor->at >= PyList_GET_SIZE(cursor->items) ||
         PyList_GET_ITEM(cursor->items, cursor->at++) != object;
}

// The dict of an object's attributes may share its keys with the class, and an OrderedDict has a second
// index.
static bool has_own_storage(PyObject* dict) {
  return PyDict_Check(dict) && !PyODict_Check(dict) && ((PyDictObject*)dict)->ma_values == NULL;
}

// Returns a number that any change to a plain dict changes, or 0. Python 3.14 has none.
static uint64_t version_of(PyObject* holder) {
#if PY_VERSION_HEX < 0x030E0000
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
  if (PyDict_CheckExact(holder) && has_own_storage(holder)) return ((PyDictObject*)holder)->ma_version_tag;
#endif
  (void)holder;
  return 0;
}

// A dict's version when it was last found unchanged, and where its part of the two lists ends.
typedef struct {
  uint64_t version;
  int64_t held_end, keys_end;
} Note;

static bool same_referents(PyObject* marks, Note* notes) {
  PyObject *holders = FIELD(marks, MARKS_HOLDERS), *mappings = FIELD(marks, MARKS_MAPPINGS);
  Cursor held = {FIELD(marks, MARKS_HELD), 0}, keys = {FIELD(marks, MARKS_KEYS), 0}, mapping = {mappings, 0};
  for (Py_ssize_t at = 0; at < PyList_GET_SIZE(holders); at++) {
    PyObject *holder = PyList_GET_ITEM(holders, at), *key = NULL;
    bool has_keys = mapping.at < PyList_GET_SIZE(mappings) && PyList_GET_ITEM(mappings, mapping.at) == holder;
    mapping.at += has_keys;
    uint64_t version = version_of(holder);
    if (version != 0 && version == notes[at].version) {
      held.at = (Py_ssize_t)notes[at].held_end;
      keys.at = (Py_ssize_t)notes[at].keys_end;
      continue;
    }
    if (PyObject_IS_GC(holder) && Py_TYPE(holder)->tp_traverse(holder, differs, &held)) return false;
    for (Py_ssize_t position = 0; has_keys && PyDict_Next(holder, &position, &key, NULL);) {
      if (differs(key, &keys)) return false;
    }
    notes[at] = (Note){version, held.at, keys.at};
  }
  return held.at == PyList_GET_SIZE(held.items) && keys.at == PyList_GET_SIZE(keys.items);
}

// Returns the buffer of a memoryview of contiguous bytes, or NULL.
static const Py_buffer* buffer_of(PyObject* view) {
  const Py_buffer* buffer = PyMemoryView_Check(view) ? PyMemoryView_GET_BUFFER(view) : NULL;
  return buffer != NULL && buffer->ndim == 1 && buffer->strides[0] == 1 ? buffer : NULL;
}

static PyObject* module_unchanged(PyObject* Py_UNUSED(module), PyObject* marks) {
  if (!require_tuple(marks, MARKS_NOTES + 1, "Marks")) return NULL;
  for (int field = 0; field < MARKS_NOTES; field++) {
    if (!PyList_CheckExact(FIELD(marks, field))) return PyErr_Format(PyExc_TypeError, "expected lists");
  }
  PyObject *buffers = FIELD(marks, MARKS_BUFFERS), *contents = FIELD(marks, MARKS_CONTENTS);
  PyObject* notes = FIELD(marks, MARKS_NOTES);
  if (!PyByteArray_Check(notes) ||
      PyByteArray_GET_SIZE(notes) !=
          PyList_GET_SIZE(FIELD(marks, MARKS_HOLDERS)) * (Py_ssize_t)sizeof(Note)) {
    return PyErr_Format(PyExc_TypeError, "expected a note for each holder");
  }
  bool same = same_referents(marks, (Note*)PyByteArray_AS_STRING(notes)) &&
              PyList_GET_SIZE(buffers) == PyList_GET_SIZE(contents);
  for (Py_ssize_t at = 0; same && at < PyList_GET_SIZE(buffers); at++) {
    const Py_buffer* buffer = buffer_of(PyList_GET_ITEM(buffers, at));
    PyObject* bytes = PyList_GET_ITEM(contents, at);
    same = buffer != NULL && PyBytes_Check(bytes) && PyBytes_GET_SIZE(bytes) == buffer->len &&
           memcmp(buffer->buf, PyBytes_AS_STRING(bytes), (size_t)buffer->len) == 0;
  }
  return PyBool_FromLong(same);
}

enum { END_BYTES = 16 };

static bool same_ends(const char* one, const char* other, Py_ssize_t size) {
  Py_ssize_t last = size - END_BYTES;
  return last >= 0 && memcmp(one, other, END_BYTES) == 0 && memcmp(one + last, other + last, END_BYTES) == 0;
}

static bool copy_parts(PyObject* targets, PyObject* sources, bool saving) {
  if (targets == Py_None || sources == Py_None) return true;
  if (!require_tuple(targets, 0, "Parts") || !require_tuple(sources, PyTuple_GET_SIZE(targets), "Parts")) {
    return false;
  }
  for (Py_ssize_t at = 0; at < PyTuple_GET_SIZE(targets); at++) {
    const Py_buffer *target = buffer_of(FIELD(targets, at)), *source = buffer_of(FIELD(sources, at));
    if (target == NULL || source == NULL || target->readonly || target->len != source->len) {
      PyErr_SetString(PyExc_ValueError, "expected memoryviews of equal sizes");
      return false;
    }
    if (!saving || !same_ends(target->buf, source->buf, target->len)) {
      memmove(target->buf, source->buf, (size_t)target->len);
    }
  }
  return true;
}

static PyObject* module_switch_memory(PyObject* Py_UNUSED(module), PyObject* const* args, Py_ssize_t count) {
  if (count != 3) return PyErr_Format(PyExc_TypeError, "expected live, save and load");
  return copy_parts(args[1], args[0], true) && copy_parts(args[0], args[2], false) ? Py_NewRef(Py_None)
                                                                                   : NULL;
}

#define SWAP(type, one, other, field) \
  do {                                \
    type held = (one)->field;         \
    (one)->field = (other)->field;    \
    (other)->field = held;            \
  } while (0)

static PyObject* module_swap_storage(PyObject* Py_UNUSED(module), PyObject* const* args, Py_ssize_t count) {
  if (count != 2) return PyErr_Format(PyExc_TypeError, "expected two containers");
#ifndef Py_GIL_DISABLED
  if (PyList_Check(args[0]) && PyList_Check(args[1])) {
    PyListObject *one = (PyListObject*)args[0], *other = (PyListObject*)args[1];
    SWAP(PyObject**, one, other, ob_item);
    SWAP(Py_ssize_t, one, other, allocated);
    SWAP(Py_ssize_t, one, other, ob_base.ob_size);
    Py_RETURN_TRUE;
  }
  if (has_own_storage(args[0]) && has_own_storage(args[1])) {
    PyDictObject *one = (PyDictObject*)args[0], *other = (PyDictObject*)args[1];
    SWAP(PyDictKeysObject*, one, other, ma_keys);
    SWAP(Py_ssize_t, one, other, ma_used);
    for (int at = 0; at < 2; at++) {  // A dict that has only held numbers is not tracked.
      if (!PyObject_GC_IsTracked(args[at])) PyObject_GC_Track(args[at]);
    }
    Py_RETURN_TRUE;
  }
#endif
  Py_RETURN_FALSE;
}

// `argument` is a tuple of a Python hook and the names of the events that it wants.
static int audit(const char* event, PyObject* arguments, void* argument) {
  PyObject* events = FIELD((PyObject*)argument, 1);
  for (Py_ssize_t at = 0; at < PyTuple_GET_SIZE(events); at++) {
    const char* name = PyUnicode_DATA(FIELD(events, at));
    if (name[0] != event[0] || strcmp(name, event) != 0) continue;
    PyObject* result =
        PyObject_CallFunctionObjArgs(FIELD((PyObject*)argument, 0), FIELD(events, at), arguments, NULL);
    Py_XDECREF(result);
    return result == NULL ? -1 : 0;
  }
  return 0;
}

static PyObject* module_add_audit_hook(PyObject* Py_UNUSED(module), PyObject* args) {
  PyObject *hook = NULL, *events = NULL;
  if (!PyArg_ParseTuple(args, "OO!:add_audit_hook", &hook, &PyTuple_Type, &events)) return NULL;
  for (Py_ssize_t at = 0; at < PyTuple_GET_SIZE(events); at++) {
    if (!PyUnicode_Check(FIELD(events, at))) return PyErr_Format(PyExc_TypeError, "expected names of events");
  }
  return PySys_AddAuditHook(audit, Py_NewRef(args)) < 0 ? NULL
                                                        : Py_NewRef(Py_None);  // No hook is ever removed.
}

static bool load_name(PyObject** target, const char* name) {
  *target = PyUnicode_InternFromString(name);
  return *target != NULL;
}

static bool load_attribute(PyObject** target, PyObject* module, const char* name) {
  *target = PyObject_GetAttrString(module, name);
  return *target != NULL;
}

static bool load_dtype(PyObject** target, PyObject* module, const char* name) {
  *target = PyObject_CallMethod(module, "dtype", "s", name);
  return *target != NULL;
}

static bool load_names(void) {
  return load_name(&names.dtype, "dtype") && load_name(&names.type, "type") &&
         load_name(&names.step, "step") && load_name(&names.reset, "reset") &&
         (names.reset_keywords = Py_BuildValue("NN", PyUnicode_InternFromString("seed"),
                                               PyUnicode_InternFromString("options"))) != NULL &&
         load_name(&names.step_idle, "step_idle") && load_name(&names.write_obs, "write_obs") &&
         load_name(&names.write_reward, "write_reward") && load_name(&names.write_info, "write_info") &&
         load_name(&names.end_episode, "end_episode") && load_name(&names.fail, "fail");
}

static bool load_numpy(void) {
  PyObject* module = PyImport_ImportModule("numpy");
  bool loaded = module != NULL && load_attribute(&numpy.ndarray, module, "ndarray") &&
                load_attribute(&numpy.float64, module, "float64") &&
                load_dtype(&numpy.float64_dtype, module, "float64") &&
                load_dtype(&numpy.int64_dtype, module, "int64") &&
                load_dtype(&numpy.bool_dtype, module, "bool");
  Py_XDECREF(module);
  return loaded;
}

static bool load_twin(void) {
  PyObject* module = PyImport_ImportModule("zmqvec.envs.python_loop");
  bool loaded = module != NULL && load_attribute(&twin.plain_types, module, "PLAIN_TYPES") &&
                load_attribute(&twin.reward_types, module, "REWARD_TYPES") &&
                load_attribute(&twin.store_value, module, "store_value") &&
                load_attribute(&twin.store_info, module, "store_info") &&
                load_attribute(&twin.unpack_job, module, "unpack_job") &&
                load_attribute(&twin.unpack_reset, module, "unpack_reset") &&
                load_attribute(&twin.unpack_step, module, "unpack_step");
  Py_XDECREF(module);
  return loaded;
}

#define WITH_KEYWORDS(function) (PyCFunction)(void (*)(void))(function), METH_VARARGS | METH_KEYWORDS
#define BY_POSITION(function) (PyCFunction)(void (*)(void))(function), METH_FASTCALL

static PyMethodDef functions[] = {
    {"step_envs", WITH_KEYWORDS(module_step_envs), "See `python_loop.step_envs`."},
    {"store_obs", WITH_KEYWORDS(module_store_obs), "See `python_loop.store_obs`."},
    {"store_info", WITH_KEYWORDS(module_store_info), "See `python_loop.store_info`."},
    {"add_rewards", BY_POSITION(module_add_rewards), "See `python_loop.add_rewards`."},
    {"unchanged", module_unchanged, METH_O, "See `swapping.unchanged`."},
    {"switch_memory", BY_POSITION(module_switch_memory), "See `swapping.switch_memory`."},
    {"swap_storage", BY_POSITION(module_swap_storage), "See `swapping.swap_storage`."},
    {"add_audit_hook", module_add_audit_hook, METH_VARARGS, "See `compiled.add_audit_hook`."},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {
    .m_base = PyModuleDef_HEAD_INIT,
    .m_name = "zmqvec.envs._compiled_loop",
    .m_doc = "The compiled twin of `python_loop`.",
    .m_size = -1,
    .m_methods = functions,
};

PyMODINIT_FUNC PyInit__compiled_loop(void) {
  return load_names() && load_numpy() && load_twin() ? PyModule_Create(&definition) : NULL;
}
