import ij.ImageJ;
import ij.ImagePlus;
import ij.Prefs;
import ij.WindowManager;
import ij.io.OpenDialog;
import java.awt.Component;
import java.awt.Container;
import java.awt.EventQueue;
import java.awt.Point;
import java.awt.Rectangle;
import java.awt.Robot;
import java.awt.Window;
import java.awt.event.InputEvent;
import java.io.File;
import java.util.Arrays;
import java.util.concurrent.Callable;
import java.util.concurrent.FutureTask;
import javax.swing.JList;

/**
 * Desktop ImageJ under real mouse events: File > Open, then a double click on each name given.
 * The first argument is the folder that the dialog starts in. Prints the image's pixels.
 */
public class MouseDriver {
    // A native menu does not say where its items are, and GTK's dialog does not say where its rows
    // are. So the menu is clicked by position, and the dialog is ImageJ's other one, Swing's.
    static final Point FILE_MENU = new Point(15, 12), OPEN_ITEM = new Point(40, 53);
    static Robot robot;

    public static void main(String[] arguments) {
        try {
            openWithTheMouse(arguments[0], Arrays.copyOfRange(arguments, 1, arguments.length));
            System.exit(0);
        } catch (Throwable failure) {
            failure.printStackTrace();
            System.exit(1);
        }
    }

    static void openWithTheMouse(String start, String[] names) throws Exception {
        robot = new Robot();
        robot.setAutoWaitForIdle(true);
        ImageJ window = new ImageJ(null, ImageJ.EMBEDDED);
        Prefs.useJFileChooser = true;
        OpenDialog.setDefaultDirectory(start);
        robot.waitForIdle();
        Point corner = await("the window", () -> window.isShowing() ? window.getLocationOnScreen() : null);
        for (Point item : new Point[] {FILE_MENU, OPEN_ITEM}) {
            click(new Point(corner.x + item.x, corner.y + item.y), 1);
        }
        for (String name : names) {
            await(name, () -> placeOf(name));
            robot.delay(600); // or two double clicks count as one fourfold click
            click(await(name, () -> placeOf(name)), 2);
        }
        ImagePlus image = await("an image", WindowManager::getCurrentImage);
        System.out.println(image.getOriginalFileInfo().getFilePath());
        for (int[] column : image.getProcessor().getIntArray()) {
            System.out.println(Arrays.toString(column));
        }
    }

    static void click(Point place, int times) {
        robot.mouseMove(place.x, place.y);
        robot.setAutoWaitForIdle(false);
        for (int done = 0; done < times; done++) {
            robot.mousePress(InputEvent.BUTTON1_DOWN_MASK);
            robot.mouseRelease(InputEvent.BUTTON1_DOWN_MASK);
        }
        robot.setAutoWaitForIdle(true);
        robot.waitForIdle();
    }

    /** Where the dialog shows that name, or null. */
    static Point placeOf(String name) {
        for (Window window : Window.getWindows()) {
            JList<?> list = listIn(window);
            for (int row = 0; list != null && row < list.getModel().getSize(); row++) {
                if (list.getModel().getElementAt(row) instanceof File file && file.getName().equals(name)) {
                    Rectangle cell = list.getCellBounds(row, row);
                    Point corner = list.getLocationOnScreen();
                    return new Point(corner.x + cell.x + 8, corner.y + cell.y + cell.height / 2);
                }
            }
        }
        return null;
    }

    static JList<?> listIn(Container container) {
        for (Component child : container.getComponents()) {
            if (child instanceof JList<?> list && list.isShowing()) return list;
            JList<?> inner = child instanceof Container box ? listIn(box) : null;
            if (inner != null) return inner;
        }
        return null;
    }

    static <T> T await(String what, Callable<T> look) throws Exception {
        for (int tries = 0; tries < 1200; tries++) {
            FutureTask<T> found = new FutureTask<>(look);
            EventQueue.invokeLater(found);
            if (found.get() != null) return found.get();
            Thread.sleep(50);
        }
        throw new IllegalStateException(what + " never appeared");
    }
}
