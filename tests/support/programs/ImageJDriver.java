import ij.CompositeImage;
import ij.IJ;
import ij.ImagePlus;
import ij.Prefs;
import ij.io.FileSaver;
import ij.measure.Calibration;
import ij.process.ImageProcessor;
import ij.process.LUT;
import java.io.BufferedOutputStream;
import java.io.BufferedReader;
import java.io.ByteArrayOutputStream;
import java.io.DataOutputStream;
import java.io.FileOutputStream;
import java.io.IOException;
import java.io.InputStreamReader;
import java.io.PrintStream;
import java.nio.charset.StandardCharsets;

/** Runs headless ImageJ for the tests: a tab-separated command in, a line of answer out. */
public class ImageJDriver {
    private ImagePlus image;

    public static void main(String[] unused) throws IOException {
        PrintStream answers = new PrintStream(System.out, true, StandardCharsets.UTF_8);
        ByteArrayOutputStream complaints = new ByteArrayOutputStream();
        // ImageJ prints a failure and carries on with blank pixels, so any output is an error.
        System.setOut(new PrintStream(complaints, true));
        ImageJDriver driver = new ImageJDriver();
        BufferedReader commands =
            new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
        for (String line; (line = commands.readLine()) != null; complaints.reset()) {
            String answer = "";
            try {
                IJ.redirectErrorMessages(true);
                answer = driver.run(line.split("\t"));
            } catch (Exception failure) {
                System.out.print(failure);
            }
            answer = complaints.size() > 0 ? "error=" + complaints : answer;
            answers.println(answer.replace('\n', ' '));
        }
    }

    private String run(String[] words) throws IOException {
        switch (words[0]) {
            case "open":
                image = IJ.openImage(words[1]);
                return describe();
            case "virtual":
                image = IJ.openVirtual(words[1]);
                return describe();
            case "dump":
                dump(Integer.parseInt(words[1]), words[2]);
                return "";
            case "paint":
                plane(Integer.parseInt(words[1])).setf(
                    Integer.parseInt(words[3]),
                    Integer.parseInt(words[2]),
                    (float) image.getCalibration().getRawValue(Double.parseDouble(words[4])));
                return "";
            case "save":
                Prefs.intelByteOrder = words[2].equals("<");
                return new FileSaver(image).saveAsTiff(words[1]) ? "" : "error=not saved";
            default:
                throw new IllegalArgumentException(words[0]);
        }
    }

    private ImageProcessor plane(int number) {
        return image.getStack().getProcessor(number + 1);
    }

    /** The values that a user sees, as big-endian doubles. RGB gives 0xRRGGBB. */
    private void dump(int number, String path) throws IOException {
        ImageProcessor pixels = plane(number);
        Calibration calibration = image.getCalibration();
        try (DataOutputStream file =
                new DataOutputStream(new BufferedOutputStream(new FileOutputStream(path)))) {
            for (int at = 0; at < pixels.getPixelCount(); at++) {
                boolean isRgb = image.getBitDepth() == 24;
                file.writeDouble(
                    isRgb ? pixels.get(at) & 0xffffff : calibration.getCValue(pixels.getf(at)));
            }
        }
    }

    private String describe() {
        Calibration calibration = image.getCalibration();
        StringBuilder colours = new StringBuilder();
        if (image instanceof CompositeImage) {
            for (LUT table : ((CompositeImage) image).getLuts()) {
                colours.append(String.format("%06X:%s:%s ", table.getRGB(255) & 0xffffff, table.min, table.max));
            }
        }
        return String.join("\t",
            "frames=" + image.getNFrames(), "slices=" + image.getNSlices(),
            "channels=" + image.getNChannels(), "height=" + image.getHeight(),
            "width=" + image.getWidth(), "bits=" + image.getBitDepth(),
            "pixel_width=" + calibration.pixelWidth, "pixel_height=" + calibration.pixelHeight,
            "pixel_depth=" + calibration.pixelDepth, "unit=" + calibration.getUnit(),
            "x_origin=" + calibration.xOrigin, "frame_interval=" + calibration.frameInterval,
            "time_unit=" + calibration.getTimeUnit(), "colours=" + colours.toString().trim(),
            "look=" + String.format("%06X:%s:%s", image.getProcessor().getColorModel().getRGB(255) & 0xffffff,
                image.getDisplayRangeMin(), image.getDisplayRangeMax()),
            "label=" + image.getStack().getSliceLabel(1));
    }
}
