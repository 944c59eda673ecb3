// A worker that serves a cart that must balance a pole (Barto, Sutton and Anderson, 1983).
// cartpole.py is the same simulator in Python; keep the arithmetic of the two in the same order.
#include <array>
#include <zmqvec/worker.hpp>

namespace {

constexpr double cart_mass = 1.0;
constexpr double pole_mass = 0.1;
constexpr double total_mass = cart_mass + pole_mass;
constexpr double half_length = 0.5;
constexpr double push = 10.0;
constexpr double dt = 0.02;
constexpr double max_position = 2.4;
constexpr double max_angle = 0.21;

// Series that are accurate at this pole's angles and, unlike libm, give the same bits on every machine.
double sine(double x) { return x * (1 - x * x / 6 * (1 - x * x / 20 * (1 - x * x / 42))); }
double cosine(double x) { return 1 - x * x / 2 * (1 - x * x / 12 * (1 - x * x / 30)); }

class CartPole : public zmqvec::Env {
 public:
  explicit CartPole(const zmqvec::Map& kwargs) {
    if (!kwargs["gravity"].is_nil()) gravity_ = kwargs["gravity"].as_number("gravity");
    if (!(gravity_ >= 0 && gravity_ <= 100)) throw std::invalid_argument("gravity must be from 0 to 100");
  }

  void reset(const zmqvec::Map& options, zmqvec::Map& /*info*/) override {
    position_ = random().uniform(-0.05, 0.05);
    velocity_ = random().uniform(-0.05, 0.05);
    angle_ = random().uniform(-0.05, 0.05);
    spin_ = random().uniform(-0.05, 0.05);
    if (!options["angle"].is_nil()) angle_ = options["angle"].as_number("angle");
    if (!(std::abs(angle_) <= max_angle)) throw std::invalid_argument("angle must be from -0.21 to 0.21");
  }

  zmqvec::Outcome step(zmqvec::Row action, zmqvec::Map& info) override {
    const std::int64_t direction = action.items<std::int64_t>()[0];
    if (direction != 0 && direction != 1) {
      throw std::invalid_argument("the action must be 0 or 1, got " + std::to_string(direction));
    }
    const double sin = sine(angle_);
    const double cos = cosine(angle_);
    const double thrust =
        ((direction == 1 ? push : -push) + pole_mass * half_length * spin_ * spin_ * sin) / total_mass;
    const double swing =
        (gravity_ * sin - cos * thrust) / (half_length * (4.0 / 3 - pole_mass * cos * cos / total_mass));
    position_ += dt * velocity_;
    velocity_ += dt * (thrust - pole_mass * half_length * swing * cos / total_mass);
    angle_ += dt * spin_;
    spin_ += dt * swing;

    const bool fell = std::abs(angle_) > max_angle;
    const bool terminated = fell || std::abs(position_) > max_position;
    if (terminated) info.set("fell", fell);
    return {1.0, terminated, false};
  }

  void observe(zmqvec::Row observation) const override {
    const zmqvec::Span<float> items = observation.items<float>();
    items[0] = static_cast<float>(position_);
    items[1] = static_cast<float>(velocity_);
    items[2] = static_cast<float>(angle_);
    items[3] = static_cast<float>(spin_);
  }

  zmqvec::Array render() const override {
    constexpr std::uint32_t height = 128;
    constexpr std::uint32_t width = 384;
    zmqvec::Array picture = zmqvec::Array::zeros<std::uint8_t>({height, width, 3});
    std::uint8_t* pixel = picture.items<std::uint8_t>().begin();
    for (std::uint32_t row = 0; row < height; ++row) {
      for (std::uint32_t column = 0; column < width; ++column) {
        const Colour colour = colour_at((column - 191.5) / 64 - position_, (87.5 - row) / 64);
        pixel = std::copy(colour.begin(), colour.end(), pixel);
      }
    }
    return picture;
  }

 private:
  using Colour = std::array<std::uint8_t, 3>;

  /// `x` and `y` are metres from the hinge.
  Colour colour_at(double x, double y) const {
    const double along = x * sine(angle_) + y * cosine(angle_);
    const double across = x * cosine(angle_) - y * sine(angle_);
    const double from_wheel = std::abs(x) - 0.2;
    if (x * x + y * y < 0.0025) return {250, 200, 60};                                          // Hinge
    if (along > 0 && along < 2 * half_length && std::abs(across) < 0.04) return {200, 90, 50};  // Pole
    if (from_wheel * from_wheel + (y + 0.25) * (y + 0.25) < 0.0064) return {30, 30, 30};        // Wheels
    if (std::abs(x) < 0.32 && y < 0 && y > -0.24) return {50, 90, 160};                         // Cart
    if (y > -0.33) return {230, 240, 250};                                                      // Sky
    return std::abs(x + position_) < max_position ? Colour{120, 130, 120} : Colour{190, 120, 120};
  }

  double gravity_ = 9.8;
  double position_ = 0;
  double velocity_ = 0;
  double angle_ = 0;
  double spin_ = 0;
};

}  // namespace

int main(int argc, char** argv) {
  constexpr float inf = std::numeric_limits<float>::infinity();
  zmqvec::EnvSpec spec("cartpole",
                       zmqvec::Space::box<float>({-4.8F, -inf, -0.42F, -inf}, {4.8F, inf, 0.42F, inf}),
                       zmqvec::Space::discrete(2),
                       [](const zmqvec::Map& kwargs) { return std::make_unique<CartPole>(kwargs); });
  spec.kwargs = {"gravity"};
  spec.max_episode_steps = 500;
  spec.render_fps = 50;
  return zmqvec::serve(argc, argv, {spec});
}
