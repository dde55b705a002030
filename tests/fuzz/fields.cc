#include "tests/fuzz/fields.h"

#include <bit>
#include <cmath>
#include <cstring>
#include <span>

#include <flatbuffers/idl.h>

#include "tests/fuzz/target.h"

namespace shardstep::fuzz {
namespace {

namespace fb = flatbuffers;

const fb::StructDef& envelope_schema() {
  static const auto parser = [] {
    auto made = std::make_unique<fb::Parser>();
    std::string text;
    require(fb::LoadFile(SHARDSTEP_WIRE_SCHEMA, false, &text) && made->Parse(text.c_str()),
            "cannot read " SHARDSTEP_WIRE_SCHEMA);
    return made;
  }();
  return *parser->root_struct_def_;
}

/// A field of any type, or an element of one.
struct Field {
  explicit Field(const fb::Type& own) : type(own) {}

  bool is_scalar() const { return fb::IsScalar(type.base_type); }
  const std::vector<fb::FieldDef*>& schema() const { return type.struct_def->fields.vec; }
  /// A vector of structs, whose bytes are in `text`.
  bool is_packed() const { return fb::IsVector(type) && fb::IsStruct(type.VectorType()); }

  fb::Type type;
  bool present = false;
  uint64_t bits = 0;
  std::string text;
  /// A vector's elements, or a table's fields once it is present.
  std::vector<Field> parts;
};

Field read_field(const fb::Type& type, const uint8_t* address) {
  Field field(type);
  field.present = address != nullptr && !fb::IsStruct(type);  // Only a reference is one.
  if (!field.present) return field;
  if (field.is_scalar()) {
    std::memcpy(&field.bits, address, fb::SizeOf(type.base_type));
    return field;
  }
  address += fb::ReadScalar<fb::uoffset_t>(address);
  if (fb::IsString(type)) {
    field.text = reinterpret_cast<const fb::String*>(address)->str();
  } else if (field.is_packed()) {
    field.text.assign(reinterpret_cast<const char*>(address) + sizeof(fb::uoffset_t),
                      fb::ReadScalar<fb::uoffset_t>(address) * type.struct_def->bytesize);
  } else if (fb::IsVector(type)) {
    const size_t stride = fb::InlineSize(type.VectorType());
    for (size_t i = 0; i < fb::ReadScalar<fb::uoffset_t>(address); ++i) {
      field.parts.push_back(
          read_field(type.VectorType(), address + sizeof(fb::uoffset_t) + i * stride));
    }
  } else {
    const auto* table = reinterpret_cast<const fb::Table*>(address);
    for (const fb::FieldDef* member : field.schema()) {
      fb::Type own = member->value.type;
      if (own.base_type == fb::BASE_TYPE_UNION) {  // The field before it says which table it is.
        own = own.enum_def->FindByValue(std::to_string(field.parts.back().bits))->union_type;
      }
      field.parts.push_back(read_field(own, table->GetAddressOf(member->value.offset)));
    }
  }
  return field;
}

/// Calls `use` with a scalar as an unsigned number of its own size.
template <typename Use>
void as_sized(const Field& scalar, Use use) {
  const size_t size = fb::SizeOf(scalar.type.base_type);
  if (size == 1) return use(static_cast<uint8_t>(scalar.bits));
  if (size == 2) return use(static_cast<uint16_t>(scalar.bits));
  size == 4 ? use(static_cast<uint32_t>(scalar.bits)) : use(scalar.bits);
}

/// Newer FlatBuffers take the alignment too.
void start_vector(auto& out, size_t count, size_t size) {
  if constexpr (requires { out.StartVector(count, size, size); }) {
    out.StartVector(count, size, size);
  } else {
    out.StartVector(count, size);
  }
}

fb::Offset<void> write_field(fb::FlatBufferBuilder& out, const Field& field) {
  if (fb::IsString(field.type)) return out.CreateString(field.text).o;
  if (field.is_packed()) {
    start_vector(out, field.text.size() / sizeof(uint64_t), sizeof(uint64_t));
    out.PushBytes(reinterpret_cast<const uint8_t*>(field.text.data()), field.text.size());
    return out.EndVector(field.text.size() / field.type.struct_def->bytesize);
  }
  const bool is_vector = fb::IsVector(field.type);
  std::vector<fb::Offset<void>> offsets;
  for (const Field& part : field.parts) {
    const bool is_apart = !part.is_scalar() && (part.present || is_vector);
    offsets.push_back(is_apart ? write_field(out, part) : 0);
  }
  if (is_vector) {
    if (!fb::IsScalar(field.type.element)) return out.CreateVector(offsets).o;
    start_vector(out, field.parts.size(), fb::SizeOf(field.type.element));
    for (size_t i = field.parts.size(); i-- > 0;) {
      as_sized(field.parts[i], [&](auto value) { out.PushElement(value); });
    }
    return out.EndVector(field.parts.size());
  }
  const fb::uoffset_t start = out.StartTable();
  for (size_t i = 0; i < field.parts.size(); ++i) {
    const fb::voffset_t slot = field.schema()[i]->value.offset;
    if (!field.parts[i].present) continue;
    if (field.parts[i].is_scalar()) {
      as_sized(field.parts[i], [&](auto value) { out.AddElement(slot, value); });
    } else {
      out.AddOffset(slot, offsets[i]);
    }
  }
  return out.EndTable(start);
}

uint64_t changed_number(uint64_t was, const Change& change) {
  const auto [low, high] = change.value;
  switch (change.how % 8) {
    case 0:
    case 1:
      return was + (low % 2 == 0 ? 1 + high % 2 : -1 - high % 2);
    case 2:
      return low;
    case 3:
      return (uint64_t{1} << low % 64U) + high % 3 - 1;
    case 4:
      return -uint64_t{low % 4U};
    default:
      return low % 7;
  }
}

void change_scalar(Field& field, const Change& change) {
  constexpr std::array kReals = {0.0,  1.0,   -1.0,   0.5,   2.0,      1e-3,      1e-30,      1e-44,
                                 1e30, 3.e38, 1e-320, 1e300, HUGE_VAL, -HUGE_VAL, double{NAN}};
  const double real = kReals[change.value[0] % kReals.size()];
  if (field.type.base_type == fb::BASE_TYPE_DOUBLE) {
    field.bits = std::bit_cast<uint64_t>(real);
  } else if (field.type.base_type == fb::BASE_TYPE_FLOAT) {
    field.bits = std::bit_cast<uint32_t>(static_cast<float>(real));
  } else if (fb::IsBool(field.type.base_type)) {
    field.bits = field.bits == 0 ? 1 : 0;
  } else {
    field.bits = changed_number(field.bits, change);
  }
}

void change_text(std::string& text, const Change& change) {
  const std::array<std::string, 10> texts = {
      "",           text + "x", "t0",    "table",     "server:2",
      "\xff\x1b[m", "{}%n\"\n", "../..", {"a\0b", 3}, std::string(1023 + change.value[1] % 3, 'n')};
  text = texts[change.value[0] % texts.size()];
}

void make_present(Field& field) {
  if (std::exchange(field.present, true) || field.type.base_type != fb::BASE_TYPE_STRUCT) return;
  for (const fb::FieldDef* member : field.schema()) field.parts.emplace_back(member->value.type);
}

void change_field(Field& field, std::span<const uint8_t> path, const Change& change) {
  make_present(field);
  if (field.is_scalar()) return change_scalar(field, change);
  if (fb::IsString(field.type)) return change_text(field.text, change);
  if (field.is_packed()) {
    return field.text.resize(change.value[0] % 4 * field.type.struct_def->bytesize,
                             static_cast<char>(change.value[1]));
  }
  const uint8_t choice = path.empty() ? change.value[1] : path.front();
  path = path.subspan(path.empty() ? 0 : 1);
  std::vector<Field>& parts = field.parts;
  if (!fb::IsVector(field.type)) {
    if (parts.empty()) return;
    Field& part = parts[choice % parts.size()];
    return choice < 240 ? change_field(part, path, change) : void(part = Field(part.type));
  }
  if (!parts.empty() && choice < 160)
    return change_field(parts[choice % parts.size()], path, change);
  if (parts.empty() || choice >= 192) {
    constexpr size_t kLongest = 20;
    Field filler = parts.empty() ? Field(field.type.VectorType()) : parts.back();
    return parts.resize(changed_number(parts.size(), change) % kLongest, filler);
  }
  for (Field& part : parts) change_field(part, path, change);
}

Field read_header(const Bytes& header) {
  const fb::Type type(fb::BASE_TYPE_STRUCT, const_cast<fb::StructDef*>(&envelope_schema()));
  return read_field(type, header.at<uint8_t>());
}

Bytes write_header(const Field& envelope) {
  fb::FlatBufferBuilder out;
  out.Finish(write_field(out, envelope), wire::EnvelopeIdentifier());
  return Bytes::copy_of(out.GetBufferPointer(), out.GetSize());
}

size_t place_in_envelope(const char* name) {
  const auto& fields = envelope_schema().fields;
  return std::find(fields.vec.begin(), fields.vec.end(), fields.Lookup(name)) - fields.vec.begin();
}

}  // namespace

wire::Body body_type(uint8_t number) {
  return static_cast<wire::Body>(1 + number % static_cast<uint8_t>(wire::Body::MAX));
}

Bytes with_change(const Bytes& header, const Change& change) {
  Field envelope = read_header(header);
  change_field(envelope.parts[place_in_envelope("body")], change.path, change);
  return write_header(envelope);
}

Bytes with_epoch(const Bytes& header, uint64_t epoch) {
  Field envelope = read_header(header);
  Field& field = envelope.parts[place_in_envelope("epoch")];
  field.present = true;
  field.bits = epoch;
  return write_header(envelope);
}

Bytes with_type(const Bytes& header, wire::Body type) {
  Field envelope = read_header(header);
  Field& tag = envelope.parts[place_in_envelope("body_type")];
  tag.bits = static_cast<uint8_t>(type);
  Field body(tag.type.enum_def->FindByValue(std::to_string(tag.bits))->union_type);
  make_present(body);
  const Field& was = envelope.parts[place_in_envelope("body")];
  for (size_t i = 0; i < body.parts.size(); ++i) {
    for (size_t j = 0; j < was.parts.size(); ++j) {
      if (body.schema()[i]->name == was.schema()[j]->name &&
          body.parts[i].type == was.parts[j].type) {
        body.parts[i] = was.parts[j];
      }
    }
  }
  envelope.parts[place_in_envelope("body")] = std::move(body);
  return write_header(envelope);
}

}  // namespace shardstep::fuzz
