// Finds an optimizer's parameters, gradients and state in its Python containers.
#pragma once

#include <unordered_map>
#include <vector>

#include "client/python/native/object.hpp"

namespace opkiln::python {

// A table has a row for each parameter, with these columns and then one for each key of its state.
enum ColumnNumber : std::size_t { k_param, k_grad, k_first_key };

// The objects that an optimizer holds now. Null stands for what is missing or None.
class Table {
 public:
  // `places` says where in `state` each row was last time, which saves hashing a tensor in Python.
  // With it, the state of a parameter without a gradient is not read.
  Table(PyObject* groups, PyObject* state, PyObject* keys, const std::vector<std::size_t>& places)
      : m_width(k_first_key + PyTuple_Size(keys)) {
    m_is_readable = read_params(groups) && PyDict_Check(state) && read_rows(state, keys, places);
  }

  // False for containers of other types, which may behave in any way.
  bool is_readable() const { return m_is_readable; }

  const std::vector<Py_ssize_t>& group_sizes() const { return m_group_sizes; }
  std::size_t width() const { return m_width; }
  std::size_t size() const { return m_objects.size(); }
  PyObject* operator[](std::size_t cell) const { return m_objects[cell].get(); }

  std::vector<std::size_t> places() const {
    std::unordered_map<PyObject*, std::size_t> by_param;
    for (const auto& [param, own_state] : m_entries) {
      by_param.emplace(param.get(), by_param.size());
    }
    std::vector<std::size_t> places;
    for (std::size_t cell = 0; cell < size(); cell += m_width) {
      places.push_back(by_param[(*this)[cell]]);
    }
    return places;
  }

 private:
  bool read_params(PyObject* groups) {
    static PyObject* const name = interned("params");
    for (Py_ssize_t index = 0; PyList_CheckExact(groups) && index < PyList_Size(groups); ++index) {
      PyObject* group = PyList_GetItem(groups, index);
      PyObject* params = PyDict_CheckExact(group) ? PyDict_GetItem(group, name) : nullptr;
      if (params == nullptr || !PyList_CheckExact(params)) {
        return false;
      }
      const Py_ssize_t count = m_group_sizes.emplace_back(PyList_Size(params));
      const std::size_t first = size();
      m_objects.resize(first + count * m_width);
      for (Py_ssize_t row = 0; row < count; ++row) {
        m_objects[first + row * m_width] = share(PyList_GetItem(params, row));
      }
    }
    return PyList_CheckExact(groups);
  }

  bool read_rows(PyObject* state, PyObject* keys, const std::vector<std::size_t>& places) {
    static PyObject* const name = interned("grad");
    std::vector<PyObject*> names(m_width);
    for (std::size_t column = k_first_key; column < m_width; ++column) {
      names[column] = PyTuple_GetItem(keys, static_cast<Py_ssize_t>(column - k_first_key));
    }
    m_entries.reserve(PyDict_Size(state));
    PyObject* key = nullptr;
    PyObject* value = nullptr;
    for (Py_ssize_t position = 0; PyDict_Next(state, &position, &key, &value) != 0;) {
      m_entries.emplace_back(share(key), share(value));
    }
    for (std::size_t row = 0; row * m_width < size(); ++row) {
      Ref* const objects = &m_objects[row * m_width];
      objects[k_grad] = own(PyObject_GetAttr(objects[k_param].get(), name));
      if (objects[k_grad].get() == Py_None) {
        objects[k_grad] = nullptr;
        if (!places.empty()) {
          continue;
        }
      }
      const std::size_t place = row < places.size() ? places[row] : row;
      const bool is_there = place < m_entries.size() && m_entries[place].first == objects[k_param];
      PyObject* own_state = is_there                ? m_entries[place].second.get()
                            : m_width > k_first_key ? PyDict_GetItem(state, objects[k_param].get())
                                                    : nullptr;
      if (own_state != nullptr && !PyDict_CheckExact(own_state)) {
        return false;
      }
      for (std::size_t column = k_first_key; own_state != nullptr && column < m_width; ++column) {
        PyObject* found = PyDict_GetItem(own_state, names[column]);
        objects[column] = found != nullptr && found != Py_None ? share(found) : nullptr;
      }
    }
    return true;
  }

  std::size_t m_width;
  bool m_is_readable;
  std::vector<Py_ssize_t> m_group_sizes;
  std::vector<Ref> m_objects;
  std::vector<std::pair<Ref, Ref>> m_entries;
};

}  // namespace opkiln::python
